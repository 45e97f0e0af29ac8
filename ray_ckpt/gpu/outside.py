"""A helper process that takes one step of inside/steps.py on behalf of another program.

A program that is not Python has no agent, so the driver's checkpoint saves all its GPU memory.
The helper runs in the sandbox, where the driver knows the program by its PID.
"""

import os
import socket
import sys
from contextlib import suppress
from time import perf_counter

from ray_ckpt.errors import NotCapturable, RestoreFailed
from ray_ckpt.gpu import driver
from ray_ckpt.node import memory
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel


class Steps:
    def __init__(self, pid: int) -> None:
        self._pid, self._folder = pid, os.environ["RAY_CKPT_RUN_DIR"]
        with open(f"/proc/{pid}/comm", errors="replace") as comm:
            self._name = f"process {pid} ({comm.read().strip()})"
        self._gpus_file = f"{self._folder}/gpus-{pid}"

    def inspect(self, lock_seconds: float) -> dict[str, object]:
        advice = "A program that is not Python must have started CUDA itself, and not only NVML."
        with driver.reported_as(NotCapturable, f"The driver does not know {self._name}", advice):
            uuids = driver.uuids()
            driver.state(self._pid)
        with open(self._gpus_file, "w") as file:
            file.write(" ".join(uuids))
        return {"uuids": uuids, "regions": [], "kernel": b"", "unseen": 0}

    def lock(self, seconds: float) -> None:
        advice = f"Its GPU work must end within {seconds:g} s."
        with driver.reported_as(NotCapturable, f"The driver cannot lock {self._name}", advice):
            driver.call("cuInit", 0)
            driver.lock(self._pid, seconds)

    def checkpoint(self) -> int:
        doing = f"The driver cannot checkpoint {self._name}"
        advice = "Managed memory, CUDA IPC and live NCCL communicators cannot be checkpointed."
        before = memory.resident(self._pid)
        with driver.reported_as(NotCapturable, doing, advice):
            driver.call("cuInit", 0)
            driver.checkpoint(self._pid)
        return max(memory.resident(self._pid) - before, 0)

    def restore(
        self, pairs: list[tuple[str, str]], expected: list[str], fds: Fds
    ) -> dict[str, float]:

        began, doing = perf_counter(), f"The driver cannot restore {self._name}"
        self._link_socket()
        with driver.reported_as(RestoreFailed, doing), driver.needing_memory(doing):
            driver.call("cuInit", 0)
            if driver.state(self._pid) == driver.CHECKPOINTED:
                self._require_same_gpus(pairs, expected)
                driver.restore(self._pid, pairs)
            if driver.state(self._pid) != driver.RUNNING:
                driver.unlock(self._pid)
        return {"driver": perf_counter() - began, "map": 0.0}

    def _require_same_gpus(self, pairs: list[tuple[str, str]], expected: list[str]) -> None:
        """Nothing can ask the program which GPU it has landed on, so leave no doubt."""
        with open(self._gpus_file) as file:
            is_sure = bool(pairs) or file.read().split() == expected
        if not is_sure and not os.environ.get("RAY_CKPT_ONLY_GPU"):
            raise RestoreFailed(
                f"Moving {self._name}, which is not Python, to another GPU needs driver 580 "
                "or later."
            )

    def _link_socket(self) -> None:
        """The name of the driver's socket holds the PID namespace, and a copy has a new one."""
        now = f"cuda-uvmfd-{os.stat('/proc/self/ns/pid').st_ino}-{self._pid}"
        for name in os.listdir(self._folder):
            if name.startswith("cuda-uvmfd-") and name.endswith(f"-{self._pid}"):
                with suppress(FileExistsError):
                    os.symlink(name, f"{self._folder}/{now}")


def main() -> None:
    calls.answer_next(Channel(socket.socket(fileno=0)), Steps(int(sys.argv[1])))
