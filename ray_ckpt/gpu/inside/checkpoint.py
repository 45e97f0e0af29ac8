"""Makes the driver's checkpoint calls from within the process, and remembers how far they got."""

import queue
import threading
from collections.abc import Callable, Sequence

from ray_ckpt.gpu import driver, process
from ray_ckpt.gpu.inside.state import state

Outcome = queue.SimpleQueue[Exception | None]


class _Worker:
    """One long-lived thread makes every call.

    The owner's requests arrive on new threads, and the driver may tie its lock to a thread.
    """

    steps: queue.SimpleQueue[tuple[Callable[[], None], Outcome]] = queue.SimpleQueue()
    thread: threading.Thread | None = None


def lock(seconds: float) -> bool:
    """Wait for the GPU's work to end, and block CUDA calls. False if it did not end in time."""
    if state.stage == driver.LOCKED:
        return True
    decided = threading.Lock()  # taken by whichever is first: the answer or the time limit

    def step() -> None:
        driver.lock(process.current.pid(), seconds)
        if decided.acquire(blocking=False):
            state.stage = driver.LOCKED
        else:
            driver.unlock(process.current.pid())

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
    _advance(lambda: driver.checkpoint(process.current.pid()), driver.CHECKPOINTED)


def restore(pairs: Sequence[Sequence[str]]) -> None:
    """Undo `checkpoint`, if it was done."""
    if state.stage == driver.CHECKPOINTED:
        _advance(lambda: driver.restore(process.current.pid(), pairs), driver.LOCKED)


def unlock() -> None:
    """Undo `lock`, if it was done."""
    if state.stage == driver.LOCKED:
        _advance(lambda: driver.unlock(process.current.pid()), driver.RUNNING)


def _advance(step: Callable[[], None], stage: int) -> None:
    if error := _submit(step).get():
        raise error
    state.stage = stage


def _submit(step: Callable[[], None]) -> Outcome:
    if not (_Worker.thread and _Worker.thread.is_alive()):
        _Worker.thread = threading.Thread(target=_work, name="ray-ckpt-driver", daemon=True)
        _Worker.thread.start()
    outcome = Outcome()
    _Worker.steps.put((step, outcome))
    return outcome


def _work() -> None:
    process.current.use_lasting_thread()
    while True:
        step, outcome = _Worker.steps.get()
        try:
            step()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)
