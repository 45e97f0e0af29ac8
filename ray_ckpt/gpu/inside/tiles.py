"""Lets a KV cache have GPU memory only where it is in use.

A cache's buffers are divided into "tiles" of one size. A tile that nothing uses is "empty": its
addresses show one shared tile of zeros, which cannot be written. A kernel may therefore follow a
stale entry of a block table and do no harm, while a write that we have not foreseen is a fault and
not a wrong answer. The server calls `back` before it writes to a tile.

Only a sleep empties tiles, so a cache never shrinks while its server runs.
"""

import bisect
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import ClassVar

from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu import driver, layout
from ray_ckpt.gpu.inside import allocator
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK

TILE = 16 * CHUNK
# A cache that grows leaves this share of the GPU to the model's other tensors, but waits for that
# only briefly. A pool keeps twice as much free (pool/residents.py).
_SPARE_SHARE = 0.05
_SPARE_SECONDS = 1
_PATIENCE_SECONDS = 60  # for memory that it cannot do without
_POLL_SECONDS = 0.01


class _State:
    ordinal = 0
    divided: ClassVar[set[int]] = set()  # the allocations whose memory this module maps
    tiles: ClassVar[list[int]] = []  # their addresses, in order
    # The size of each part that has memory: the tiles in use, and what lies around the tiles.
    pieces: ClassVar[dict[int, int]] = {}
    unmapped: ClassVar[set[int]] = set()  # the pieces that a sleep has given up
    zeros = 0  # the handle of the shared tile, while there is one


def is_divided(address: int) -> bool:
    """Whether the allocation that begins here is made of `pieces` and empty tiles."""
    return address in _State.divided


def pieces() -> dict[int, list[Run]]:
    """By ordinal, like the allocator's table."""
    return {_State.ordinal: sorted(_State.pieces.items())} if _State.pieces else {}


def sizes() -> dict[str, int]:
    """The bytes of all allocations, of the empty tiles among them, and of the pieces."""
    if not (allocated := sum(allocator.allocated().values())):
        return {"allocated": 0, "empty": 0, "cache": 0}  # a forked child has its parent's `_State`
    cache = sum(_State.pieces.copy().values())  # the server's thread may be adding one
    return {"allocated": allocated, "empty": TILE * len(_empty()), "cache": cache}


def release(buffers: Sequence[Run], used: Sequence[Run]) -> None:
    """Empty the tiles of `buffers` that have no part in `used`. The GPU must be idle."""
    table = allocator.Table()
    if len(table.allocations) != 1:  # another GPU may have access to the memory
        return
    ((_State.ordinal, allocations),) = table.allocations.items()
    with driver.pushed(_State.ordinal):
        of_buffers = sorted(tile for buffer in buffers for tile in _tiles_of(buffer))
        unused = set(of_buffers) - _overlapping(of_buffers, used)
        if unused and not _State.zeros and not _make_zeros():
            return
        dropped = sorted(unused & _State.pieces.keys() & set(_State.tiles))
        for address, size in layout.joined((tile, TILE) for tile in dropped):
            driver.unmap(address, size)
        for tile in dropped:
            del _State.pieces[tile]
        _map_zeros(dropped)
        for address, size in allocations:
            first, end = (bisect.bisect_left(of_buffers, at) for at in (address, address + size))
            tiles = [tile for tile in of_buffers[first:end] if tile + TILE <= address + size]
            # A program that has mapped the memory itself may unmap it again, so that stays whole.
            if address in table.plain and not (is_divided(address) or unused.isdisjoint(tiles)):
                _divide((address, size), tiles, unused)


def back(ranges: Iterable[Run]) -> None:
    """Give these ranges memory, which is cleared. If too little is free, this waits for more."""
    missing = sorted(_overlapping(_State.tiles, ranges) - _State.pieces.keys())
    if not missing:
        return
    with driver.pushed(_State.ordinal), ExitStack() as releases:
        _wait_for_spare_memory(TILE * len(missing))
        handles = []
        for _ in missing:  # allocate first, while the GPU finishes its previous step
            handles.append(_allocate_patiently())
            releases.callback(driver.release, handles[-1])  # a mapping keeps the memory by itself
        driver.call("cuCtxSynchronize")  # a running kernel may be reading the zeros
        for tile, handle in zip(missing, handles, strict=True):
            driver.unmap(tile, TILE)
            driver.map_handle(_State.ordinal, tile, TILE, handle)
            _State.pieces[tile] = TILE
            driver.clear(tile, TILE)
        driver.call("cuCtxSynchronize")


def unmap(addresses: Iterable[int]) -> None:
    """Give up those of these addresses that are pieces, for a sleep."""
    for address in sorted(_State.pieces.keys() & set(addresses) - _State.unmapped):
        driver.unmap(address, _State.pieces[address])
        _State.unmapped.add(address)


def map_handle(address: int, handle: int) -> bool:
    """Put this physical memory behind a piece. Returns False if no piece has this address."""
    if address not in _State.pieces:
        return False
    unmap([address])  # it may have memory from a wake that failed
    driver.map_handle(_State.ordinal, address, _State.pieces[address], handle)
    _State.unmapped.remove(address)
    return True


def has_zeros() -> bool:
    return bool(_State.zeros)


def drop_zeros() -> None:
    """Call this before the driver's checkpoint, which would save each empty tile by itself."""
    with driver.pushed(_State.ordinal):
        for address, size in layout.joined((tile, TILE) for tile in _empty()):
            driver.unmap(address, size)
        driver.release(_State.zeros)
        _State.zeros = 0


def restore_zeros() -> None:
    if _State.divided and not _State.zeros:
        with driver.pushed(_State.ordinal):
            if not _make_zeros():
                raise NoRoom("The GPU is full.", fix="Free some GPU memory and try again.")
            _map_zeros(_empty())


def _tiles_of(buffer: Run) -> range:
    """They are counted from the buffer's end, since its first slot is always in use."""
    address, size = buffer
    end = (address + size) // CHUNK * CHUNK
    return range(end - TILE, address - 1, -TILE)


def _overlapping(tiles: Sequence[int], ranges: Iterable[Run]) -> set[int]:
    found: set[int] = set()
    for address, size in ranges:
        first = bisect.bisect_right(tiles, address - TILE)
        found.update(tiles[first : bisect.bisect_left(tiles, address + size)])
    return found


def _empty() -> list[int]:
    return [tile for tile in _State.tiles if tile not in _State.pieces]


def _divide(allocation: Run, tiles: list[int], unused: set[int]) -> None:
    """Replace one allocation's memory by pieces. It stays whole if there is no room for those."""
    address, size = allocation
    kept = layout.without([allocation], [(tile, TILE) for tile in tiles])
    kept += [(tile, TILE) for tile in tiles if tile not in unused]
    with ExitStack() as handles:
        copies = []
        for _, length in kept:
            if not (handle := _allocate(length)):
                return
            handles.callback(driver.release, handle)
            copies.append(handle)
        with ExitStack() as meanwhile:
            offset = driver.reserve(size) - address
            meanwhile.callback(driver.unreserve, address + offset, size)
            for (start, length), handle in zip(kept, copies, strict=True):
                driver.map_handle(_State.ordinal, start + offset, length, handle)
                meanwhile.callback(driver.unmap, start + offset, length)
                driver.copy(start + offset, start, length)
            driver.call("cuCtxSynchronize")
        allocator.unmap([address])
        for (start, length), handle in zip(kept, copies, strict=True):
            driver.map_handle(_State.ordinal, start, length, handle)
    _map_zeros([tile for tile in tiles if tile in unused])
    _State.divided.add(address)
    _State.pieces.update(kept)
    _State.tiles[:] = sorted(_State.tiles + tiles)


def _make_zeros() -> bool:
    if handle := _allocate(TILE):
        address = driver.reserve(TILE)
        driver.map_handle(_State.ordinal, address, TILE, handle)
        driver.clear(address, TILE)
        driver.call("cuCtxSynchronize")
        driver.unmap(address, TILE)
        driver.unreserve(address, TILE)
        _State.zeros = handle
    return bool(handle)


def _map_zeros(tiles: Sequence[int]) -> None:
    for address, size in layout.joined((tile, TILE) for tile in tiles):
        driver.map_repeated_for_reading(_State.ordinal, address, size, _State.zeros, TILE)


def _allocate(size: int) -> int:
    """Returns a handle, or 0 if the GPU is full."""
    try:
        return driver.allocate(_State.ordinal, size)
    except driver.DriverError as error:
        if error.code != driver.OUT_OF_MEMORY:
            raise
        return 0


def _wait_for_spare_memory(size: int) -> None:
    deadline = time.monotonic() + _SPARE_SECONDS
    while time.monotonic() < deadline:
        free, total = driver.free_and_total_memory()
        if free - size >= _SPARE_SHARE * total:
            return
        time.sleep(_POLL_SECONDS)


def _allocate_patiently() -> int:
    if handle := _allocate(TILE):
        return handle
    logging.getLogger("ray_ckpt").warning("The KV cache is waiting for free GPU memory.")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (handle := _allocate(TILE)):
        if time.monotonic() > deadline:
            raise NoRoom(
                f"The KV cache has found no free GPU memory for {_PATIENCE_SECONDS} s. Another "
                "program has taken what the cache gave up in a sleep.",
                fix="Move that program, or set keep_resident to false.",
            )
        time.sleep(_POLL_SECONDS)
    return handle
