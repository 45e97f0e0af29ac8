"""Puts a CUDA program that we did not start to sleep, and wakes it, given only its PID."""

import glob
import os
from contextlib import suppress

from ray_ckpt.errors import ConfigError, NoRoom, NotCapturable, Unsupported
from ray_ckpt.gpu import driver, guard, staging, ties
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.driver_only import DriverOnlyProcess
from ray_ckpt.gpu.keeper_client import Keeper, KeeperClient
from ray_ckpt.gpu.lock import gpu_lock
from ray_ckpt.gpu.sizes import listed_by_nvml, used_by_anyone
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.node import kernel, notes
from ray_ckpt.node.memory import ram_headroom

_YEARS = 1e8  # in seconds


class Program(DriverOnlyProcess):
    """Its keeper or the driver keeps track of whether it sleeps, so another command can wake it."""

    def __init__(self, pid: int) -> None:
        try:
            super().__init__(pid)
            with open(f"/proc/{pid}/stat", errors="replace") as stat:
                fields = stat.read().rpartition(")")[2].split()
            os.kill(pid, 0)
        except PermissionError:
            raise Unsupported(
                f"Process {pid} is another user's.", fix="Run this as them."
            ) from None
        except OSError:
            raise ConfigError(
                f"There is no process {pid}.", fix="nvidia-smi lists the PIDs."
            ) from None
        self._parent = int(fields[1])
        # A note says how much GPU memory its wake needs. PIDs are reused, so add its start time.
        self._note = f"suspended {pid} {fields[19]}"
        if fields[0] in "Tt":  # the driver would wait for it for ever
            raise Unsupported(
                f"Cannot reach {self.name}, which is stopped.", fix="Send it SIGCONT first."
            )
        # The program may use any GPU, whichever ones are visible to this command.
        self._env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        self._devices = Devices(self._env)
        self._keeper = KeeperClient.find(pid)

    def sleep(self, plan: SleepPlan, timeout: float) -> int | None:
        """Returns the bytes of GPU memory that it freed, or None if it was asleep already."""
        if plan.keeps or not (plan.gives_up_context or self._keeper):
            raise ConfigError(
                f"Process {self.pid} is not sglang-fast-launch, vllm-fast-launch or `ray-ckpt "
                "launch`, or has left the server to its own launcher.",
                fix="Leave out --keep-weights. For --keep-context, start it with `ray-ckpt run`.",
            )
        if self._keeper:
            self._require_no_ranks()
            return self._keeper.call(Keeper.sleep, plan.gives_up_context, timeout)
        # Exclusive, since another command may be putting this same program to sleep.
        with gpu_lock(self._env, exclusive=True):
            if (state := self.state()) == driver.CHECKPOINTED:
                return None
            self._require_no_ranks()
            self._require_no_jax()
            self._require_ram()
            before = self._devices.free()
            try:
                if state == driver.RUNNING:
                    self.lock(timeout)
                growth = self.checkpoint()
            except NotCapturable:
                with suppress(driver.DriverError):
                    driver.unlock(self.pid)
                raise
            after = self._devices.free()
            # With `run --driver-only`, the driver reuses its staging buffer, so RAM does not grow.
            needs = staging.needed_back(before, after, max(growth, self._staging_buffer_size()))
            by_uuid = {self._devices.uuids[gpu]: size for gpu, size in needs.items()}
            notes.remember(self._note, by_uuid, _YEARS)
        return sum(needs.values())

    def wake(self) -> bool:
        """False if it was awake already. After NoRoom it can be tried again."""
        if self._keeper:
            return self._keeper.call(Keeper.wake)
        with gpu_lock(self._env, exclusive=True):
            if self.state() == driver.RUNNING:
                return False
            self.run_again(self._require_gpu_memory)
            notes.forget(self._note)
        return True

    def must_keep_context(self) -> bool:
        """Whether its last sleep could go no further than standby."""
        return bool(self._keeper and self._keeper.call(Keeper.must_keep_context))

    def _require_no_ranks(self) -> None:
        found = ties.seen_from_outside(self.pid, self.name)
        # Rank 0 looks like the only rank of its communicator, but its relatives have the others.
        if ties.nccl_ranks(self.pid):
            relatives = [self._parent, *_children(self._parent), *_children(self.pid)]
            found["has_other_communicators"] |= any(any(ties.nccl_ranks(it)) for it in relatives)
        if obstacle := guard.obstacle([found], are_all=False):
            raise obstacle.restated(f"Cannot suspend {self.name}: {obstacle.problem}")

    def _require_no_jax(self) -> None:
        """JAX keeps asking about its streams, which crashes a process that is checkpointed."""
        if "/xla_cuda_plugin.so" in kernel.read(f"/proc/{self.pid}/maps"):
            raise NotCapturable(
                f"Cannot suspend {self.name}: it uses JAX, which the driver alone would crash.",
                fix="Start it with `ray-ckpt run -- COMMAND`.",
            )

    def _require_ram(self) -> None:
        # If NVML does not list the program, assume that it has all that is used on the fullest GPU.
        listed = listed_by_nvml(self._env, [self.pid]).total()
        size = listed or max(used_by_anyone(self._env).values(), default=0)
        if size > (headroom := ram_headroom()):
            raise NoRoom(
                f"Suspending {self.name} needs up to {size >> 20} MiB of RAM, and "
                f"{headroom >> 20} MiB are free.",
                fix="Free some. It goes on running.",
            )

    def _require_gpu_memory(self) -> None:
        needs = notes.recall(self._note)
        uuids = self._devices.uuids
        if not needs:  # another tool put it to sleep, so assume that it uses the emptiest GPU
            free = self._devices.free()
            needs = {uuids[free.index(max(free))]: self._staging_buffer_size()}
        known = {uuids.index(uuid): size for uuid, size in needs.items() if uuid in uuids}
        self._devices.require(known, self.name)

    def _staging_buffer_size(self) -> int:
        """After a checkpoint, the driver's staging buffer is the largest anonymous mapping."""
        with suppress(OSError), open(f"/proc/{self.pid}/smaps", errors="replace") as smaps:
            sizes = (int(line.split()[1]) for line in smaps if line.startswith("Anonymous:"))
            return max(sizes, default=0) << 10
        return 0


def _children(pid: int) -> list[int]:
    lists = map(kernel.read, glob.glob(f"/proc/{pid}/task/*/children"))
    return [int(child) for children in lists for child in children.split()]
