"""What the modules that recognise a kind of generator return."""

from typing import NamedTuple


class Write(NamedTuple):
    address: int
    size: int
    data: bytes | None = None  # None stands for new random bytes in each copy


class Generator(NamedTuple):
    """A generator in the memory of a process, and the writes that renew it."""

    path: str  # of the program or library whose use of entropy it explains, if any
    writes: list[Write]
