"""Takes the physical memory from this process's allocations, and puts the loader's in its place."""

from collections.abc import Sequence

from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu import driver, stack
from ray_ckpt.gpu.inside import allocator, sharing, tiles
from ray_ckpt.gpu.layout import Run
from ray_ckpt.rpc.channel import Channel, close_all

_stack_limits: dict[int, int] = {}  # by ordinal, as they were before `unmap`


class Misplaced(Exception):
    """The memory is on another GPU than the context."""


def unmap(parts: Sequence[tuple[int, Sequence[Run]]], generation: int) -> bool:
    """Each part is an ordinal and its allocations. False, with nothing done, after a change."""
    addresses = [address for _, allocations in parts for address, _ in allocations]
    with driver.Context(parts[0][0]):
        if not allocator.unmap(generation, addresses):
            return False
        tiles.unmap(addresses)
    for ordinal, _ in parts:
        with driver.Context(ordinal):
            _stack_limits.setdefault(ordinal, stack.limit())  # a failed wake may have left it at 0
            stack.set_limit(0)
    return True


def map_from(loader: Channel, ordinal: int, allocations: Sequence[Run], check_gpu: bool) -> bool:
    """Returns whether the memory is filled and checked already."""
    addresses = [address for address, _ in reversed(allocations)]
    is_whole = False
    with driver.Context(ordinal), sharing.importing_own_memory():
        while addresses:
            try:
                is_whole, fds = loader.receive()
                loader.send(None)
            except (EOFError, OSError) as error:
                raise RestoreFailed(f"No GPU memory came from the loader: {error}.") from None
            try:
                for fd in fds:
                    with driver.imported(fd) as handle:
                        if check_gpu and driver.ordinal_of(handle) != ordinal:
                            raise Misplaced
                        if not tiles.map_handle(address := addresses.pop(), handle):
                            allocator.map_handle(address, handle)
            finally:
                close_all(fds)
        if ordinal in _stack_limits:
            with driver.needing_memory("Cannot give the GPU's threads their stack back"):
                stack.set_limit(_stack_limits[ordinal])
            del _stack_limits[ordinal]
    return bool(is_whole)
