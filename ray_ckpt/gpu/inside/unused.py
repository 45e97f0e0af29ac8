"""GPU memory whose content does not matter, such as the free part of a KV cache.

The next save treats it as zeros without reading it, so its size adds nothing to the time.
"""

import bisect
from collections.abc import Iterable

from ray_ckpt.gpu import layout
from ray_ckpt.gpu.inside import allocator
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK

_chunks: list[Run] = []  # in order, and none overlaps another


def declare(ranges: Iterable[Run]) -> list[Run]:
    """Mark these ranges as unused, until `forget` or the next restore.

    Returns the part of each that will be left out: its whole chunks, if it is in our allocations.
    """
    ours = layout.united(run for runs in allocator.Table().allocations.values() for run in runs)
    left_out = []
    for address, size in ranges:
        first, end = address + -address % CHUNK, (address + size) // CHUNK * CHUNK
        at = bisect.bisect_left(ours, (first + 1, 0)) - 1
        is_ours = at >= 0 and first < end <= sum(ours[at])
        left_out.append((first, end - first) if is_ours else (address, 0))
    _chunks[:] = layout.united(_chunks + left_out)
    return left_out


def forget() -> None:
    _chunks.clear()


def mask(allocations: Iterable[Run]) -> bytes:
    """For each chunk of the allocations 1, or 0 if it is unused."""
    whole = bytearray()
    for address, size in allocations:
        part = bytearray(size // CHUNK)
        for start, length in layout.without([(address, size)], _chunks):
            at = (start - address) // CHUNK
            part[at : at + length // CHUNK] = b"\1" * (length // CHUNK)
        whole += part
    return bytes(whole)
