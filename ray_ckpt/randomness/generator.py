"""What the modules that recognise a kind of generator return."""

from typing import NamedTuple


class Write(NamedTuple):
    address: int
    size: int
    data: bytes | None = None  # None stands for new random bytes in each copy


class Generator(NamedTuple):
    """A generator in the memory of a process, and the writes that renew it."""

    # The program or library that the generator belongs to, or "". plan.py uses it to decide
    # whether the entropy which that code took went into a generator that is renewed.
    path: str
    writes: list[Write]
