"""Reads and changes the `model` of a JSON object, and leaves every other value as it was written.

Half of a surrogate pair, such as "\\ud83d" at the end of a text that was cut, is valid JSON, and
servers accept it. msgspec does not, so such escapes are masked while it reads the object.
"""

from collections.abc import Collection

import msgspec

# Each mask is a valid escape, followed by a byte that never occurs in UTF-8.
_MASKS = ((rb"\ud", b"\\/\xff"), (rb"\uD", b"\\/\xfe"))


class _Named(msgspec.Struct):
    model: msgspec.Raw = msgspec.Raw(b"null")


_NAMED = msgspec.json.Decoder(_Named)
_NAME: msgspec.json.Decoder[str | None] = msgspec.json.Decoder(str | None)
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def model_of(data: bytes) -> str | None:
    """Raises ValueError or RecursionError unless `data` is an object whose `model` is text."""
    return _NAME.decode(_unmasked(bytes(_NAMED.decode(_masked(data)).model)))


def with_model(data: bytes, name: str) -> bytes:
    return _unmasked(msgspec.json.encode({**_FIELDS.decode(_masked(data)), "model": name}))


def renamed(data: bytes, old: Collection[str], new: str, also_inside: tuple[str, ...]) -> bytes:
    """Changes a `model` that is among `old`, in the object itself or in one of these fields."""
    if model_of(data) in old:
        return with_model(data, new)
    if not also_inside:
        return data
    fields = _FIELDS.decode(_masked(data))
    for name in fields.keys() & also_inside:
        if (inner := _unmasked(bytes(fields[name]))).startswith(b"{"):
            fields[name] = msgspec.Raw(renamed(inner, old, new, ()))
    return _unmasked(msgspec.json.encode(fields))


def _masked(data: bytes) -> bytes:
    for escape, mask in _MASKS:
        data = data.replace(escape, mask)
    return data


def _unmasked(data: bytes) -> bytes:
    for escape, mask in _MASKS:
        data = data.replace(mask, escape)
    return data
