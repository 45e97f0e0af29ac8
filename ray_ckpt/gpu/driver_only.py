"""Saves and restores another process's GPU state with the driver's checkpoint alone.

This is the way for a program that was started without our libraries. Its memory cannot be unmapped
safely, so the transfer engine is of no use and the driver copies all of it to the process's RAM.
"""

from collections.abc import Callable

from ray_ckpt.errors import NotCapturable, RestoreFailed, Unsupported
from ray_ckpt.gpu import driver
from ray_ckpt.node import memory


class DriverOnlyProcess:
    """The driver's checkpoint calls on one process, with errors that name it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        with open(f"/proc/{pid}/comm", errors="replace") as comm:
            self.name = f"process {pid} ({comm.read().strip()})"

    def state(self) -> int:
        with driver.reported_as(Unsupported, "Cannot start CUDA", "Check that nvidia-smi works."):
            driver.call("cuInit", 0)
        advice = "It must have started CUDA itself, not only NVML. nvidia-smi lists such processes."
        with driver.reported_as(NotCapturable, f"The driver does not know {self.name}", advice):
            state = driver.state(self.pid)
        if state == driver.FAILED:
            raise RestoreFailed(
                f"The driver has lost the GPU state of {self.name}.", fix="Restart it."
            )
        return state

    def lock(self, seconds: float) -> None:
        """Wait for the process's GPU work to end, and make its further CUDA calls wait."""
        advice = f"Its GPU work must end within {seconds:g} s. Try a longer --timeout."
        with driver.reported_as(NotCapturable, f"The driver cannot lock {self.name}", advice):
            driver.call("cuInit", 0)
            driver.lock(self.pid, seconds)

    def checkpoint(self) -> int:
        """Move the locked process's GPU state to its RAM. Returns how much its RAM use grew."""
        doing = f"The driver cannot checkpoint {self.name}"
        before = memory.resident(self.pid)
        with driver.reported_as(NotCapturable, doing, driver.CHECKPOINT_LIMITS):
            driver.call("cuInit", 0)
            driver.checkpoint(self.pid)
        return max(memory.resident(self.pid) - before, 0)

    def run_again(self, check: Callable[[], None]) -> None:
        """Undo `checkpoint` and `lock`, as far as they were done.

        A restore that the driver has failed cannot be tried again, so `check` runs before it.
        """
        doing = f"The driver cannot restore {self.name}"
        with driver.reported_as(RestoreFailed, doing), driver.needing_memory(doing):
            driver.call("cuInit", 0)
            if driver.state(self.pid) == driver.CHECKPOINTED:
                check()
                driver.restore(self.pid)
            if driver.state(self.pid) != driver.RUNNING:
                driver.unlock(self.pid)
