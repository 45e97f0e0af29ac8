"""Inspects the ELF file of a compiled program or library."""

import mmap
from contextlib import suppress

_MAGIC = b"\x7fELF"


def is_static(path: str) -> bool:
    """Whether the program is statically linked, and so ignores LD_PRELOAD."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(4096)
        return start.startswith(_MAGIC) and b"/ld-" not in start
    return False


def is_go(path: str) -> bool:
    return contains(path, b"\xff Go buildinf:")


def contains(path: str, text: bytes) -> bool:
    return offset_of(path, text) >= 0


def offset_of(path: str, text: bytes) -> int:
    """The offset of these bytes, or -1 if they are absent or this is not a readable ELF file."""
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(text) if content[:4] == _MAGIC else -1
    return -1
