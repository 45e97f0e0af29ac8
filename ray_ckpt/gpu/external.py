"""Suspends and resumes any CUDA program, through the driver alone.

The transfer engine is of no use here: a running program's memory cannot be unmapped safely.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import pynvml

from ray_ckpt.errors import ConfigError, NoRoom, NotCapturable, RestoreFailed, Unsupported
from ray_ckpt.gpu import driver, staging
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.native import library_path
from ray_ckpt.node import memory


def run_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` with the library that speeds up the driver's staging."""
    library, added = library_path("staging"), {"RAY_CKPT_KEEP_STAGING": "1"}
    if " " in library:  # LD_PRELOAD cannot name such a path, but the search path can
        folder, library = os.path.split(library)
        added["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), folder]))
    added["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), library]))
    return {**env, **added}


class Program:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            with open(f"/proc/{pid}/stat", errors="replace") as stat:
                name, _, fields = stat.read().partition("(")[2].rpartition(")")
            os.kill(pid, 0)
        except PermissionError:
            raise Unsupported(f"Process {pid} is another user's. Run this as them.") from None
        except OSError:
            raise ConfigError(f"There is no process {pid}. nvidia-smi lists the PIDs.") from None
        state, *rest = fields.split()
        self.name = f"process {pid} ({name})"
        self.identity = f"{pid} {rest[18]}"  # with its start time, since PIDs are used again
        if state in "Tt":  # the driver would wait for it for ever
            raise Unsupported(f"Cannot reach {self.name}, which is stopped. Send it SIGCONT first.")
        self._devices = Devices(
            {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        )

    def suspend(self, seconds: float, headroom: int) -> dict[str, int] | None:
        """Returns the memory that `resume` needs, by UUID; None if it was suspended already."""
        if (state := self._state()) == driver.CHECKPOINTED:
            return None
        if (held := _memory_bound(self.pid, self._devices.uuids)) > headroom:
            raise NoRoom(
                f"Suspending {self.name} needs up to {held >> 20} MiB of RAM, and "
                f"{headroom >> 20} MiB are free. Free some. It goes on running."
            )
        with self._locked(state, seconds):
            free, resident = self._devices.free(), memory.resident(self.pid)
            driver.checkpoint(self.pid)
        after, staged = self._devices.free(), memory.resident(self.pid) - resident
        # A staging buffer that is used again was resident before.
        needs = staging.needed_back(free, after, max(staged, _largest_mapping(self.pid)))
        return {self._devices.uuids[gpu]: size for gpu, size in needs.items()}

    def resume(self, needs: Mapping[str, int] | None) -> bool:
        """False if it was running already. After NoRoom it can be tried again."""
        if (state := self._state()) == driver.RUNNING:
            return False
        with driver.reported_as(RestoreFailed, f"The driver cannot resume {self.name}"):
            if state == driver.CHECKPOINTED:
                self._require(needs)  # a failed cuCheckpointProcessRestore cannot be retried
                driver.restore(self.pid)
            driver.unlock(self.pid)
        return True

    def _require(self, needs: Mapping[str, int] | None) -> None:
        uuids = self._devices.uuids
        if not needs:  # someone else suspended it: go by its staging buffer, on the best GPU
            free = self._devices.free()
            needs = {uuids[free.index(max(free))]: _largest_mapping(self.pid)}
        known = {uuids.index(uuid): size for uuid, size in needs.items() if uuid in uuids}
        self._devices.require(known, self.name)

    def _state(self) -> int:
        with driver.reported_as(Unsupported, "Cannot start CUDA", "Check that nvidia-smi works."):
            driver.call("cuInit", 0)
        advice = "Give the PID of a process that uses CUDA; nvidia-smi lists them."
        with driver.reported_as(NotCapturable, f"The driver does not know {self.name}", advice):
            state = driver.state(self.pid)
        if state == driver.FAILED:
            raise RestoreFailed(f"The driver has lost the GPU state of {self.name}. Restart it.")
        return state

    @contextmanager
    def _locked(self, state: int, seconds: float) -> Iterator[None]:
        try:
            if state == driver.RUNNING:
                driver.lock(self.pid, seconds)
            yield
        except driver.DriverError as error:
            with suppress(driver.DriverError):
                driver.unlock(self.pid)
            advice = (
                f"Its GPU work did not end within {seconds:g} s; try a longer --timeout."
                if error.code == driver.NOT_READY
                else "Managed memory, CUDA IPC and live NCCL communicators are not supported."
            )
            raise NotCapturable(f"Cannot suspend {self.name}: {error}. {advice}") from None


def _memory_bound(pid: int, uuids: Sequence[str]) -> int:
    """At most how much GPU memory a process holds."""
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
        fullest: int = max(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)
    except pynvml.NVMLError as error:
        raise Unsupported(f"NVML failed: {error}. Check that nvidia-smi works.") from None
    own = 0
    for gpu in gpus:
        with suppress(pynvml.NVMLError):
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            own += sum(user.usedGpuMemory or 0 for user in users if user.pid == pid)
    # In a container with its own PIDs, NVML does not tell processes apart.
    return own or fullest


def _largest_mapping(pid: int) -> int:
    """The resident size of the largest anonymous mapping: after a checkpoint, the driver's."""
    with suppress(OSError), open(f"/proc/{pid}/smaps", errors="replace") as smaps:
        sizes = (int(line.split()[1]) for line in smaps if line.startswith("Anonymous:"))
        return max(sizes, default=0) << 10
    return 0
