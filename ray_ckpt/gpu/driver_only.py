"""Saves and restores another process's GPU state with the driver's checkpoint alone.

This is the way for a process that we cannot run our own code in. Its memory cannot be unmapped
safely, so the transfer engine is of no use and the driver copies all of it to the process's RAM.
There are two such cases: a process of an engine that is not Python, for which `main` runs as a
helper in the sandbox, and any CUDA program that `ray-ckpt suspend` is given (see any_program.py).
"""

import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

from ray_ckpt.errors import NotCapturable, RestoreFailed, Unsupported
from ray_ckpt.gpu import driver
from ray_ckpt.gpu.ties import Ties, seen_from_outside
from ray_ckpt.node import memory
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel


class DriverOnlyProcess:
    """The driver's checkpoint calls on one process, with errors that name it."""

    slow_work_advice = ""  # what the user can do if the process's GPU work does not end in time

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
        advice = f"Its GPU work must end within {seconds:g} s. {self.slow_work_advice}".rstrip()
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

    def run_again(self, check: Callable[[], None], pairs: Sequence[Sequence[str]] = ()) -> None:
        """Undo `checkpoint` and `lock`, as far as they were done.

        A restore that the driver has failed cannot be tried again, so `check` runs before it.
        """
        doing = f"The driver cannot restore {self.name}"
        with driver.reported_as(RestoreFailed, doing), driver.needing_memory(doing):
            driver.call("cuInit", 0)
            if driver.state(self.pid) == driver.CHECKPOINTED:
                check()
                driver.restore(self.pid, pairs)
            if driver.state(self.pid) != driver.RUNNING:
                driver.unlock(self.pid)


class _EngineSteps(DriverOnlyProcess):
    """The steps of inside/steps.py, taken for a process of an engine from within its sandbox."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._folder = os.environ["RAY_CKPT_RUN_DIR"]
        self._gpus_file = f"{self._folder}/gpus-{pid}"

    def ties(self) -> Ties:
        return seen_from_outside(self.pid, self.name, self._folder)

    def inspect(self, lock_seconds: float) -> dict[str, object]:
        with driver.reported_as(NotCapturable, f"Cannot list the GPUs of {self.name}"):
            uuids = driver.uuids()
        self.state()
        with open(self._gpus_file, "w") as file:
            file.write(" ".join(uuids))
        sizes = {"unseen": 0, "unused": 0, "allocated": {}, "cache": 0}
        return {"uuids": uuids, "regions": [], **sizes}

    def restore(
        self, pairs: list[tuple[str, str]], expected: list[str], stay_locked: bool, fds: Fds
    ) -> dict[str, float]:
        """`stay_locked` is for ranks, and the guard lets no such process be a rank."""
        began = perf_counter()
        self._link_socket()
        self.run_again(lambda: self._require_same_gpus(pairs, expected), pairs)
        return {"driver": perf_counter() - began, "map": 0.0}

    def _require_same_gpus(self, pairs: list[tuple[str, str]], expected: list[str]) -> None:
        """We cannot ask the process which GPU it was restored to, so that must be certain."""
        with open(self._gpus_file) as file:
            is_certain = bool(pairs) or file.read().split() == expected
        if not is_certain and not os.environ.get("RAY_CKPT_ONLY_GPU"):
            raise RestoreFailed(
                f"Moving {self.name}, which is not Python, to another GPU needs driver 580 "
                "or later."
            )

    def _link_socket(self) -> None:
        """Let the driver find the restored process's socket under the name that it expects.

        That name contains the number of the PID namespace, and a copy is in a new namespace.
        """
        expected = f"cuda-uvmfd-{os.stat('/proc/self/ns/pid').st_ino}-{self.pid}"
        for name in os.listdir(self._folder):
            if name.startswith("cuda-uvmfd-") and name.endswith(f"-{self.pid}"):
                with suppress(FileExistsError):
                    os.symlink(name, f"{self._folder}/{expected}")


def main() -> None:
    """Take one step for the process whose PID is the argument. The call arrives on stdin."""
    calls.answer_next(Channel(socket.socket(fileno=0)), _EngineSteps(int(sys.argv[1])))
