"""What can be told from the start of a compiled program."""

from contextlib import suppress


def is_static(path: str) -> bool:
    """Whether it names no dynamic linker, and so loads no preloaded library."""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(4096)
        return start.startswith(b"\x7fELF") and b"/ld-" not in start
    return False
