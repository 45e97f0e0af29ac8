"""Where a region's chunks lie in GPU memory. A "run" or "stretch" is a range of addresses."""

import bisect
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
    sizes = iter(sizes)
    space = 0
    for address, left in stretches:
        while left:
            space = space or next(sizes)
            taken = min(left, space)
            group.append((address, taken))
            address += taken
            left -= taken
            space -= taken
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


def united(stretches: Iterable[Run]) -> list[Run]:
    """The bytes that are in any of these, in order and each once."""
    whole: list[Run] = []
    for address, size in sorted(it for it in stretches if it[1] > 0):
        if whole and sum(whole[-1]) >= address:
            whole[-1] = whole[-1][0], max(whole[-1][1], address + size - whole[-1][0])
        else:
            whole.append((address, size))
    return whole


def without(stretches: Iterable[Run], holes: Sequence[Run]) -> list[Run]:
    """The bytes of `stretches` that are in none of `holes`, which are in order and apart."""
    left = []
    for address, size in stretches:
        end = address + size
        first = max(bisect.bisect_left(holes, (address, 0)) - 1, 0)
        for start, length in holes[first : bisect.bisect_left(holes, (end, 0))]:
            if start > address:
                left.append((address, start - address))
            address = max(address, start + length)
        if address < end:
            left.append((address, end - address))
    return left


def sums_of_stored(sums: bytes, stored: bytes) -> bytes:
    """Given a checksum for every chunk, select those of the stored chunks."""
    whole = runs([(0, len(stored) * CHUNK)], stored)
    return b"".join(sums[at // CHUNK * 8 : (at + size) // CHUNK * 8] for at, size in whole)


def spread(values: bytes, mask: bytes, width: int) -> bytes:
    """`values` has `width` bytes for each chunk that `mask` marks. Fill in zeros for the rest."""
    whole = bytearray(len(mask) * width)
    done = 0
    for at, size in runs([(0, len(mask) * CHUNK)], mask):
        start, length = at // CHUNK * width, size // CHUNK * width
        whole[start : start + length] = values[done : done + length]
        done += length
    return bytes(whole)
