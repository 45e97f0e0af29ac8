"""What vLLM's scheduler does for a sleep: it drops its oldest blocks, and pauses between two steps.

Written against vLLM 0.26.0 and 0.35.0. The frontend calls `pause` as a utility of the engine core.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy

from ray_ckpt.errors import Busy
from ray_ckpt.workloads.server.inside import step_pauser
from ray_ckpt.workloads.server.inside.paged_cache import Cost, Mask
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from vllm_ext.inside import private, worker


def install() -> None:
    """The owner calls this in every process."""
    for function in (attach, has_whole_buffers, pause):
        private.add_to_engine_cores(function)


def attach(core: Any) -> None:
    step_pauser.note_scheduler()


def has_whole_buffers(core: Any) -> bool:
    """Whether a part of the KV cache can be dropped only when no block at all is in use."""
    return any(whole for _, _, whole in _describe_caches(core))


def pause(core: Any, order: dict[str, Any]) -> None:
    with _without_watchdog():
        step_pauser.pause(functools.partial(_set_aside, core, SleepOrder(**order)))  # type: ignore[typeddict-item]


def _set_aside(core: Any, order: SleepOrder) -> None:
    if order["at_once"] and core.vllm_config.parallel_config.pipeline_parallel_size > 1:
        raise Busy("Its pipeline cannot be paused while requests run.", fix="Let them finish.")
    pool = core.scheduler.kv_cache_manager.block_pool
    ranks = _describe_caches(core)
    slot_bytes, rounding, whole = map(sum, zip(*ranks, strict=True))
    limit = order["limit"] * len(ranks) // order["ranks"]  # each data-parallel engine has a share
    used = _trim(pool, Cost(slot_bytes, rounding), limit - whole, order["at_once"])
    discards_whole = whole >= limit and not used[1:].any()
    # The scheduler can give blocks memory only in its own process.
    is_lazy = order["is_lazy"] and len(ranks) == 1 and worker.is_in_this_process()
    if is_lazy and not isinstance(pool.get_new_blocks, functools.partial):
        pool.get_new_blocks = functools.partial(_with_memory, pool.get_new_blocks)
    _in_workers(
        core, worker.keep_blocks, used.tobytes(), discards_whole, {**order, "is_lazy": is_lazy}
    )


def _trim(pool: Any, cost: Cost, limit: int, has_requests: bool) -> Mask:
    """Drop the oldest cached blocks until the rest fits. Returns the blocks that are in use."""
    free = pool.free_block_queue.get_all_free_blocks()  # the cached ones, from the oldest on
    used = numpy.ones(len(pool.blocks), dtype=bool)
    used[[block.block_id for block in free]] = False
    if has_requests and (running := cost.of(used)) > limit:
        raise step_pauser.too_much_running(running)
    cached = [block.block_id for block in free if block.block_hash is not None]
    used[cached] = True
    dropped = 0
    while dropped < len(cached) and (excess := cost.of(used) - limit) > 0:
        count = excess // cost.slot_bytes + 1 if cost.slot_bytes else len(cached)
        used[cached[dropped : dropped + count]] = False
        dropped += count
    pool.evict_blocks(set(cached[:dropped]))
    return used


def _with_memory(get_new_blocks: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    blocks = get_new_blocks(*args, **kwargs)
    worker.require_blocks([block.block_id for block in blocks])
    return blocks


@functools.cache
def _describe_caches(core: Any) -> list[Any]:
    blocks = core.scheduler.kv_cache_manager.block_pool.blocks
    return _in_workers(core, worker.describe_cache, len(blocks))


def _in_workers(core: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    return list(core.collective_rpc(private.method_name(function), None, args, None))


def _without_watchdog() -> AbstractContextManager[Any]:
    """vLLM 0.35 has a watchdog, which is off already while the engine waits for requests."""
    module = sys.modules.get("vllm.utils.watch_dog")
    watchdog = module.get_watch_dog() if module else None
    return watchdog.disable() if watchdog and getattr(watchdog, "active", False) else nullcontext()
