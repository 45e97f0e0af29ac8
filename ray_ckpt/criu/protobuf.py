"""Just enough of CRIU's image encoding to move pages. Its Python bindings are not on PyPI."""

import struct

Message = dict[int, list[int | bytes]]


def read_image(path: str) -> tuple[bytes, list[bytes]]:
    """An image file's magic numbers and its messages. Raises ValueError if it is not one."""
    with open(path, "rb") as file:
        data = file.read()
    messages, at = [], 8
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        if end > len(data):
            raise ValueError(f"{path} ends within a message")
        messages.append(data[at + 4 : end])
        at = end
    return data[:8], messages


def write_image(path: str, magic: bytes, messages: list[bytes]) -> None:
    with open(path, "wb") as file:
        file.write(magic + b"".join(struct.pack("<I", len(body)) + body for body in messages))


def decode(data: int | bytes) -> Message:
    if isinstance(data, int):
        raise ValueError("expected a message and found a number")
    fields: Message = {}
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, at = _varint(data, at)
        if tag & 7 == 0:
            fields.setdefault(tag >> 3, []).append(number)
        elif tag & 7 == 2:
            fields.setdefault(tag >> 3, []).append(data[at : at + number])
            at += number
        else:
            raise ValueError(f"unknown wire type {tag & 7}")
    return fields


def number(message: Message, field: int) -> int:
    value = message[field][0]
    if not isinstance(value, int):
        raise ValueError("expected a number and found a message")
    return value


def encode(numbers: dict[int, int]) -> bytes:
    data = bytearray()
    for field, value in numbers.items():
        for rest in (field << 3, value):
            while rest > 127:
                data.append(rest & 127 | 128)
                rest >>= 7
            data.append(rest)
    return bytes(data)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at
