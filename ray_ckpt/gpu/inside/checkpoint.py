"""Makes the driver's checkpoint calls on this same process, and remembers how far they got."""

import os
import queue
import threading
from collections.abc import Callable, Sequence

from ray_ckpt.gpu import driver

Outcome = queue.SimpleQueue[Exception | None]


class _State:
    """One long-lived thread makes every call.

    The owner's requests arrive on new threads, and the driver may tie its lock to a thread.
    """

    stage = driver.RUNNING
    steps: queue.SimpleQueue[tuple[Callable[[], None], Outcome]] = queue.SimpleQueue()
    thread: threading.Thread | None = None


def lock(seconds: float) -> bool:
    """Wait for the GPU's work to end, and block CUDA calls. False if it did not end in time."""
    if _State.stage == driver.LOCKED:
        return True
    decided = threading.Lock()  # taken by whichever is first: the answer or the time limit

    def step() -> None:
        driver.lock(os.getpid(), seconds)
        if decided.acquire(blocking=False):
            _State.stage = driver.LOCKED
        else:
            driver.unlock(os.getpid())

    outcome = _submit(step)
    try:
        error = outcome.get(timeout=1.5 * seconds + 1)  # the driver may ignore its own limit
    except queue.Empty:
        if decided.acquire(blocking=False):
            return False
        error = outcome.get()
    if isinstance(error, driver.DriverError) and error.code == driver.NOT_READY:
        return False
    if error:
        raise error
    return True


def checkpoint() -> None:
    _advance(lambda: driver.checkpoint(os.getpid()), driver.CHECKPOINTED)


def restore(pairs: Sequence[Sequence[str]]) -> None:
    """Undo `checkpoint`, if it was done."""
    if _State.stage == driver.CHECKPOINTED:
        _advance(lambda: driver.restore(os.getpid(), pairs), driver.LOCKED)


def unlock() -> None:
    """Undo `lock`, if it was done."""
    if _State.stage == driver.LOCKED:
        _advance(lambda: driver.unlock(os.getpid()), driver.RUNNING)


def _advance(step: Callable[[], None], stage: int) -> None:
    if error := _submit(step).get():
        raise error
    _State.stage = stage


def _submit(step: Callable[[], None]) -> Outcome:
    if not (_State.thread and _State.thread.is_alive()):
        _State.thread = threading.Thread(target=_work, name="ray-ckpt-driver", daemon=True)
        _State.thread.start()
    outcome = Outcome()
    _State.steps.put((step, outcome))
    return outcome


def _work() -> None:
    while True:
        step, outcome = _State.steps.get()
        try:
            step()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)
