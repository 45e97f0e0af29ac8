"""The small part of Protocol Buffers that CRIU's images need. Its bindings are not on PyPI."""

import struct
from collections.abc import Mapping

Message = dict[int, list[int | bytes]]  # the values of each field; a nested message is bytes


def read_image(path: str) -> tuple[bytes, list[bytes]]:
    """An image file's magic numbers and its messages. Raises ValueError if it is not one."""
    with open(path, "rb") as file:
        data = file.read()
    messages = []
    at = 8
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


def encode(fields: Mapping[int, int | bytes]) -> bytes:
    data = b""
    for field, value in fields.items():
        if isinstance(value, int):
            data += _encode_varint(field << 3) + _encode_varint(value)
        else:
            data += _encode_varint(field << 3 | 2) + _encode_varint(len(value)) + value
    return data


def encode_message(message: Message) -> bytes:
    """The opposite of `decode`."""
    return b"".join(encode({field: it}) for field in message for it in message[field])


def _encode_varint(value: int) -> bytes:
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Decode the variable-length integer at `at`. Returns it, and the offset after it."""
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at += 1
        shift += 7
        if data[at - 1] < 128:
            return value, at
