"""What each rank does for us. These functions are called between two steps of the engine."""

from typing import Any

import numpy

from ray_ckpt.gpu.inside import unused
from ray_ckpt.workloads.server.inside import credentials, kv_cache, step_pauser
from ray_ckpt.workloads.server.inside.paged_cache import PagedCache
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from vllm_ext.inside import private


class _State:
    cache: PagedCache | None = None
    whole: list[Any]  # the buffers in which we cannot tell the blocks apart


def install() -> None:
    """The owner calls this in every process."""
    for function in (private.missing_kv_field, clear_cache, describe_cache, keep_blocks, activate):
        private.add_to_workers(function)


def clear_cache(worker: Any) -> None:
    private.synchronize(worker)
    unused.forget()
    if not private.has_constants_in_kv_cache(worker):
        kv_cache.clear(buffer for buffer, _ in private.kv_buffers(worker))
    private.synchronize(worker)


def describe_cache(worker: Any, blocks: int) -> tuple[int, int, int]:
    """Returns the `Cost` of its blocks, and the bytes that can only be kept or dropped together.

    Call it once. A cache that contains constants counts as neither, and is saved like the weights.
    """
    _State.cache = PagedCache(blocks)
    _State.whole = []
    buffers = [] if private.has_constants_in_kv_cache(worker) else private.kv_buffers(worker)
    for buffer, views in buffers:
        known = [(view, at) for view in views if (at := _block_dimension(view, blocks)) >= 0]
        if len(known) < len(views) or not _State.cache.add(buffer, known):
            _State.whole.append(buffer)
    return *_State.cache.cost(), sum(buffer.nbytes for buffer in _State.whole)


def keep_blocks(worker: Any, mask: bytes, discards_whole: bool, order: SleepOrder) -> None:
    """`mask` has a byte for each block, which is 1 if it is in use."""
    assert _State.cache is not None
    used = numpy.frombuffer(mask, dtype=bool)
    private.synchronize(worker)
    unused.forget()
    if discards_whole:
        step_pauser.discard(_State.whole, order)
    if order["is_lazy"] and _State.cache.is_on_gpu:
        _State.cache.release(used)
    kv_cache.drop_unused(_State.cache, used)
    private.synchronize(worker)


def is_in_this_process() -> bool:
    return _State.cache is not None


def require_blocks(blocks: list[int]) -> None:
    assert _State.cache is not None
    _State.cache.require(blocks)


def activate(worker: Any, seed: int, env: dict[str, str | None]) -> None:
    private.set_seed(seed)
    credentials.set_environment(env)


def _block_dimension(view: Any, blocks: int) -> int:
    """It is the first, or comes after one for keys and values. Returns -1 if that is not clear.

    A kernel may split each block into several, so the dimension's size is a multiple of `blocks`.
    """
    fitting = [at for at, size in enumerate(view.shape[:2]) if size and size % blocks == 0]
    return fitting[0] if len(fitting) == 1 else -1
