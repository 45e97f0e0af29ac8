"""Where a region's chunks lie in GPU memory. A "run" or "stretch" is a range of addresses."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from ray_ckpt.snapshot.chunks import CHUNK

Run = tuple[int, int]  # address and size


def runs(allocations: Iterable[Sequence[int]], stored: bytes, wanted: int = 1) -> Iterator[Run]:
    """The runs of chunks whose byte in `stored` is `wanted`. No run spans two allocations."""
    first = 0
    for address, size in allocations:
        end = first + size // CHUNK
        start = stored.find(wanted, first, end)
        while start >= 0:
            stop = stored.find(1 - wanted, start, end)
            stop = end if stop < 0 else stop
            yield address + (start - first) * CHUNK, (stop - start) * CHUNK
            start = stored.find(wanted, stop, end)
        first = end


def cut(stretches: Iterable[Run], size: int) -> Iterator[list[Run]]:
    """The same bytes in groups of `size`; the last may be smaller."""
    return cut_by(stretches, repeat(size))


def cut_by(stretches: Iterable[Run], sizes: Iterable[int]) -> Iterator[list[Run]]:
    group: list[Run] = []
    sizes, space = iter(sizes), 0
    for address, left in stretches:
        while left:
            space = space or next(sizes)
            taken = min(left, space)
            group.append((address, taken))
            address, left, space = address + taken, left - taken, space - taken
            if not space:
                yield group
                group = []
    if group:
        yield group


def size_of(stretches: Iterable[Run]) -> int:
    return sum(size for _, size in stretches)


def joined(stretches: Iterable[Run]) -> list[Run]:
    """The same bytes in the same order, with adjacent runs merged."""
    whole: list[Run] = []
    for address, size in stretches:
        if whole and sum(whole[-1]) == address:
            whole[-1] = whole[-1][0], whole[-1][1] + size
        else:
            whole.append((address, size))
    return whole


def sums_of_stored(sums: bytes, stored: bytes) -> bytes:
    """Given a checksum for every chunk, select those of the stored chunks."""
    whole = runs([(0, len(stored) * CHUNK)], stored)
    return b"".join(sums[at // CHUNK * 8 : (at + size) // CHUNK * 8] for at, size in whole)


def spread(values: bytes, mask: bytes, width: int) -> bytes:
    """`values` has `width` bytes for each chunk that `mask` marks. Fill in zeros for the rest."""
    whole, done = bytearray(len(mask) * width), 0
    for at, size in runs([(0, len(mask) * CHUNK)], mask):
        start, length = at // CHUNK * width, size // CHUNK * width
        whole[start : start + length] = values[done : done + length]
        done += length
    return bytes(whole)
