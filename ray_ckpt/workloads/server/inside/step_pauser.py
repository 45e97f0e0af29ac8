"""Keeps a server's scheduler between two steps, for a capture or a sleep.

The owner calls `prepare` in every process, and then has the frontend send an order, which makes the
scheduler call `pause`. In a process without a scheduler, the owner's calls do nothing.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from ray_ckpt.errors import Busy, NotCapturable
from ray_ckpt.gpu.inside import unused
from ray_ckpt.workloads.server.inside import kv_cache

_STEP_SECONDS = 30  # one step may take longer, as when it loads new weights

_paused = threading.Event()
_unpaused = threading.Event()
_failures: list[Exception] = []
_has_scheduler = threading.Event()


class SleepOrder(TypedDict):
    """What a sleep asks of a scheduler. A capture has none, and empties the KV cache."""

    limit: int  # how many bytes of the KV cache to keep at most, on all ranks together
    ranks: int
    is_lazy: bool  # whether to free the rest now, and take it back only when it is needed
    at_once: bool  # whether requests may be running. If not, all have finished
    # Whether a canary checks the wake. If not, only slots that are known to be free are dropped.
    is_checked: bool
    has_canary_now: bool  # whether that is this sleep's wake, and not an earlier one


def note_scheduler() -> None:
    _has_scheduler.set()


def pause(work: Callable[[], None]) -> None:
    """Prepare the KV cache with `work`, and then block the scheduler's thread until `unpause`."""
    unused.forget()
    try:
        work()
    except Exception as error:
        _failures.append(error)
    _paused.set()
    _unpaused.wait()


def discard(tensors: Sequence[Any], order: SleepOrder) -> None:
    """Drop buffers whose slots we do not know, if a canary has shown or will show that we may."""
    if order["is_checked"]:
        # A resident engine would keep their content, and its canary would then prove nothing.
        kv_cache.clear(tensors, overwrite=order["has_canary_now"])


def too_much_running(size: int) -> Busy:
    return Busy(
        f"Its running requests have {size >> 20} MiB of KV cache, more than a sleep keeps.",
        fix="Let them finish, or allow more RAM for conversations.",
    )


def prepare() -> None:
    # Clear `_unpaused` first, or a stale order could report "paused" without blocking.
    _unpaused.clear()
    _paused.clear()
    _failures.clear()


def wait_until_paused(at_once: bool) -> None:
    if _has_scheduler.is_set() and not _paused.wait(seconds := _STEP_SECONDS if at_once else 120):
        problem = f"The server's scheduler was still busy after {seconds} s."
        raise Busy(problem, fix="Let its requests finish.") if at_once else NotCapturable(problem)
    if _failures and isinstance(_failures[0], Busy):
        raise _failures[0]
    if _failures:
        raise NotCapturable(f"Cannot prepare the server's KV cache: {_failures[0]!r}.")


def unpause() -> None:
    _unpaused.set()
