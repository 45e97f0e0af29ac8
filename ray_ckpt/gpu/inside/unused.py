"""GPU memory whose content does not matter, such as an empty KV cache.

The next save treats it as zeros without reading it, so its size adds nothing to the time.
"""

from collections.abc import Iterable

from ray_ckpt.gpu.inside import allocator
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK

_chunks: list[Run] = []


def declare(ranges: Iterable[Run]) -> list[Run]:
    """Mark these ranges as unused, in place of any earlier ones.

    Returns the part of each that will be left out: its whole chunks, if it is in our allocations.
    """
    ours = [run for runs in allocator.Table().allocations.values() for run in runs]
    _chunks.clear()
    for address, size in ranges:
        first, end = address + -address % CHUNK, (address + size) // CHUNK * CHUNK
        is_ours = any(start <= first < end <= start + length for start, length in ours)
        _chunks.append((first, end - first) if is_ours else (address, 0))
    return list(_chunks)


def forget() -> None:
    _chunks.clear()


def mask(allocations: Iterable[Run]) -> bytes:
    """For each chunk of the allocations 1, or 0 if it is unused."""
    whole = bytearray()
    for address, size in allocations:
        part = bytearray(b"\1") * (size // CHUNK)
        for first, length in _chunks:
            if address <= first and first + length <= address + size:
                at = (first - address) // CHUNK
                part[at : at + length // CHUNK] = bytes(length // CHUNK)
        whole += part
    return bytes(whole)
