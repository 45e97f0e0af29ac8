"""Takes the physical memory from a process's allocations, and puts the loader's in its place."""

from collections.abc import Sequence
from contextlib import ExitStack

from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu import driver, stack
from ray_ckpt.gpu.inside import allocator, tiles
from ray_ckpt.gpu.inside.state import state
from ray_ckpt.gpu.layout import Run
from ray_ckpt.rpc.channel import Channel, close_all


class Misplaced(Exception):
    """The memory is on another GPU than the context."""


def unmap(ordinal: int, allocations: Sequence[Run]) -> None:
    addresses = [address for address, _ in allocations]
    with driver.Context(ordinal):
        allocator.unmap(addresses)
        tiles.unmap(addresses)
        state.stack_limits.setdefault(ordinal, stack.limit())  # a failed wake may have left it at 0
        stack.set_limit(0)


def map_from(loader: Channel, ordinal: int, allocations: Sequence[Run], check_gpu: bool) -> None:
    addresses = [address for address, _ in reversed(allocations)]
    with driver.Context(ordinal):
        while addresses:
            try:
                _, fds = loader.receive()
                loader.send(None)
            except (EOFError, OSError) as error:
                raise RestoreFailed(f"No GPU memory came from the loader: {error}.") from None
            try:
                for fd in fds:
                    _map(addresses.pop(), fd, ordinal if check_gpu else None)
            finally:
                close_all(fds)
        if ordinal in state.stack_limits:
            with driver.needing_memory("Cannot give the GPU's threads their stack back"):
                stack.set_limit(state.stack_limits[ordinal])
            del state.stack_limits[ordinal]


def _map(address: int, fd: int, expected_ordinal: int | None) -> None:
    handle = driver.import_handle(fd)
    with ExitStack() as release:
        release.callback(driver.release, handle)
        if expected_ordinal is not None and driver.ordinal_of(handle) != expected_ordinal:
            raise Misplaced
        if not tiles.map_handle(address, handle):
            release.pop_all()
            allocator.map_handle(address, handle)
