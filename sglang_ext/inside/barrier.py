"""Makes SGLang's schedulers carry out our orders between two steps.

An order flushes the prefix cache, pauses the scheduler, or gives it a launch's settings. Orders
travel in the same queue as requests, so every rank meets them at the same step. If each rank were
paused by a separate message, one could stop while the others wait for it in a collective. An order
waits until the scheduler is idle, unless it is to pause running requests.
"""

import collections
from collections.abc import Callable
from typing import Any

from ray_ckpt.workloads.server.inside import credentials, kv_cache, step_pauser
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from sglang_ext.inside import cache_pools, conversations, private

_backlog: collections.deque[Any] = collections.deque()  # an order, and whatever came after it
_schedulers: list[Any] = []  # this process's scheduler, once it is ready


def install() -> None:
    if private.in_scheduler():
        private.hook(private.REPORTS_READY, _attach)
        private.hook(private.TAKES_INPUT, _take_input)
        private.hook(private.SLEEPS, _sleep)


def attached() -> bool:
    """Whether this is a hooked scheduler. Raises an error if we cannot find its KV cache."""
    for scheduler in _schedulers:
        kv_cache.require_found("SGLang", cache_pools.missing_field(scheduler))
    return bool(_schedulers)


def _attach(original: Callable[..., Any], scheduler: Any) -> Any:
    _schedulers[:] = [scheduler]
    step_pauser.note_scheduler()
    return original(scheduler)


def _take_input(original: Callable[..., None], scheduler: Any, requests: list[Any]) -> None:
    if not requests and not _backlog:
        return original(scheduler, requests)
    _backlog.extend(requests)
    passed: list[Any] = []
    while _backlog:
        order = private.order_in(_backlog[0])
        if order is None:
            passed.append(_backlog.popleft())
        elif not _can_carry_out(order, scheduler, has_new_work=bool(passed)):
            break
        else:
            _backlog.popleft()
            _carry_out(order, scheduler)
    return original(scheduler, passed)


def _can_carry_out(order: dict[str, Any], scheduler: Any, has_new_work: bool) -> bool:
    if order.get("sleep") and order["sleep"]["at_once"]:
        return True
    is_idle = not has_new_work and private.is_idle(scheduler)
    # With DP attention, each rank has requests of its own, but idle ranks take part in the steps
    # of the others. So all of them wait for the last one. Otherwise ranks are idle together.
    return private.true_on_all_ranks(scheduler, is_idle) if order["data_parallel"] else is_idle


def _sleep(original: Callable[..., None], scheduler: Any) -> None:
    if not _backlog:  # --sleep-on-idle would wait a second for a message that is already here
        original(scheduler)


def _carry_out(order: dict[str, Any], scheduler: Any) -> None:
    if order["do"] == "flush":
        private.flush_prefix_cache(scheduler)
    elif order["do"] == "pause":
        step_pauser.pause(lambda: _prepare_cache(scheduler, order["sleep"]))
    else:
        private.set_fields(order["fields"])
        private.set_seed(scheduler, order["fields"]["random_seed"])
        credentials.set_environment(order["env"])


def _prepare_cache(scheduler: Any, sleep: SleepOrder | None) -> None:
    private.stop_watchdog(scheduler)
    private.synchronize(scheduler)
    if sleep:
        conversations.set_aside(scheduler, sleep)
    else:
        private.flush_prefix_cache(scheduler)
        cache_pools.drop_image_embeddings()
        kv_cache.clear(cache_pools.tensors(scheduler))
    private.synchronize(scheduler)
