"""Makes SGLang's schedulers carry out our orders between two steps, when they are idle.

An order flushes the prefix cache, pauses the scheduler, or gives it a launch's settings. Orders
travel in the same queue as requests, so every rank meets them at the same step. If each rank were
paused by a separate message, one could stop while the others wait for it in a collective.
"""

import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ray_ckpt.errors import NotCapturable
from ray_ckpt.workloads.server.inside import credentials, kv_cache
from sglang_ext.inside import cache_pools, private

_PAUSE_TIMEOUT = 120

_backlog: collections.deque[Any] = collections.deque()  # an order, and whatever came after it
_schedulers: list[Any] = []  # this process's scheduler, once it is ready
_paused = threading.Event()
_unpaused = threading.Event()
_failures: list[Exception] = []
_process_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install() -> None:
    if private.in_scheduler():
        private.hook(private.REPORTS_READY, _attach)
        private.hook(private.TAKES_INPUT, _take_input)
        private.hook(private.SLEEPS, _sleep)
        private.hook("psutil.Process.__init__", _note_handle)


# The owner calls these in every process of the tree. Outside a scheduler they do nothing.


def attached() -> bool:
    """Whether this is a hooked scheduler. Raises an error if we cannot find its KV cache."""
    for scheduler in _schedulers:
        kv_cache.require_found("SGLang", cache_pools.missing_field(scheduler))
    return bool(_schedulers)


def prepare() -> None:
    # Clear `_unpaused` first, or a stale pause request could report "paused" without blocking.
    _unpaused.clear()
    _paused.clear()
    _failures.clear()


def wait_until_paused() -> None:
    if _schedulers and not _paused.wait(_PAUSE_TIMEOUT):
        raise NotCapturable(f"SGLang's scheduler was still busy after {_PAUSE_TIMEOUT} s.")
    if _failures:
        raise NotCapturable(f"Cannot empty SGLang's KV cache: {_failures[0]!r}.")


def unpause() -> None:
    _unpaused.set()


def _attach(original: Callable[..., Any], scheduler: Any) -> Any:
    _schedulers[:] = [scheduler]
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
        _pause(scheduler, order["keep_cache"])
    else:
        private.set_fields(order["fields"])
        private.set_seed(scheduler, order["fields"]["random_seed"])
        credentials.set_environment(order["env"])
        _renew_handles()


def _pause(scheduler: Any, keep_cache: bool) -> None:
    try:
        private.synchronize(scheduler)
        private.flush_prefix_cache(scheduler)
        cache_pools.drop_image_embeddings()
        kv_cache.clear(() if keep_cache else cache_pools.tensors(scheduler))
        private.synchronize(scheduler)
    except Exception as error:
        _failures.append(error)
    _paused.set()
    _unpaused.wait()


def _note_handle(original: Callable[..., None], handle: Any, *args: Any, **kwargs: Any) -> None:
    original(handle, *args, **kwargs)
    _process_handles[id(handle)] = handle


def _renew_handles() -> None:
    """Renew psutil's handles, which identify a process by a start time that a restore changes.

    Otherwise psutil refuses to signal the server when the scheduler fails or its watchdog fires.
    """
    psutil = sys.modules["psutil"]
    for handle in list(_process_handles.values()):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process.__init__(handle, handle.pid)
