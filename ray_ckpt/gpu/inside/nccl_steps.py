"""The two steps that a process takes beside those of steps.py, if it is one of several NCCL ranks.

All ranks take each step at the same time, with the driver locked. NCCL needs the driver, so each
step unlocks it. The program's threads wait at the gate meanwhile: NCCL does not refuse a
collective on a suspended communicator, and its kernel would use memory that is not mapped.
"""

from ray_ckpt.errors import EngineDied, NotCapturable
from ray_ckpt.gpu import driver
from ray_ckpt.gpu.inside import allocator, nccl, sharing, steps
from ray_ckpt.gpu.inside import checkpoint as own
from ray_ckpt.gpu.process import name as _me

_NCCL_LOG = "With NCCL_DEBUG=WARN, NCCL logs the cause."


def suspend_communicators() -> dict[int, int]:
    """Have NCCL unmap the other ranks' memory. Returns the bytes that it freed, by ordinal."""
    try:
        communicators = [it for it in sharing.communicators() if it.size > 1]
        if running := [it for it in communicators if not it.is_suspended]:
            with driver.reported_as(NotCapturable, f"Cannot suspend NCCL in {_me()}"):
                _suspend_and_lock_again(running)
    except nccl.NcclError as error:
        problem = f"Cannot suspend the NCCL communicators of {_me()}: {error}."
        if error.code != nccl.INVALID_USAGE:
            raise EngineDied(problem, fix=_NCCL_LOG) from None
        raise NotCapturable(
            problem,
            fix="Communicators must not share resources (splitShare), and "
            "NCCL_DISABLE_MEM_MANAGER must not be set.",
        ) from None
    return nccl.freed(communicators)


def resume_communicators() -> None:
    """Undo `suspend_communicators`, as far as it got, and leave the driver unlocked.

    A failure cannot be repaired.
    """
    try:
        with allocator.nccl_admitted():
            own.unlock()
            nccl.resume(sharing.communicators())
    except (nccl.NcclError, driver.DriverError) as error:
        problem = f"Cannot resume the NCCL communicators of {_me()}: {error}."
        raise EngineDied(problem, fix=_NCCL_LOG) from None


def _suspend_and_lock_again(communicators: list[nccl.Communicator]) -> None:
    with allocator.nccl_admitted():
        own.unlock()
        try:
            nccl.suspend(communicators)
        finally:
            steps.lock(steps.IDLE_SECONDS)
