"""The GPU state of a sleeping engine. Its GPU memory waits in the owner's RAM."""

import ctypes as C
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing

from ray_ckpt.gpu import guard, ready_loader, sizes
from ray_ckpt.gpu.memory_save import MemorySave, gpu_users, require_ram
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.gpu.ties import Ties
from ray_ckpt.gpu.unchanged import KnownChunks
from ray_ckpt.node import libc
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.device import Device
from ray_ckpt.timing import Phases

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_CLOEXEC, _SET_STRING, _CREATE = 1, 1, 6


class RamFiles:
    """Creates files in RAM that have no name, so that closing one frees its memory."""

    def __init__(self) -> None:
        self._mount = _huge_mount()

    def create(self, name: str) -> int:
        if self._mount < 0:
            return libc.memfd_create(f"ray-ckpt-{name}")
        return os.open(".", libc.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=self._mount)

    def close(self) -> None:
        if self._mount >= 0:
            os.close(self._mount)
            self._mount = -1


class SavedGpuState:
    """Making one takes from the processes what `plan` gives up. After an error they run as before.

    `host_pids` are the engine's PIDs as the owner sees them, and `headroom` is the free RAM.
    `last_context_size` is what the driver copied at the engine's last checkpoint, if it had one.
    `is_copy` says that the engine was restored from a snapshot; see `must_keep_context`.
    `lock_seconds` is how long its GPU work may take to end.
    """

    def __init__(
        self,
        peers: Sequence[Peer],
        env: Mapping[str, str],
        plan: SleepPlan,
        phases: Phases,
        host_pids: Collection[int] = (),
        headroom: int | None = None,
        known: KnownChunks | None = None,
        last_context_size: int = 0,
        is_copy: bool = False,
        lock_seconds: float | None = None,
    ) -> None:
        self.plan = plan
        self.must_keep_context = False  # if so, `plan` keeps the contexts whatever is asked for
        self.has_restored_ranks = False  # whether it is a copy whose ranks use NCCL
        self.contexts = sizes.BytesByGpu()  # empty while their size is not known
        self.memory: MemorySave | None = None  # None if no process uses a GPU
        self._driver_copy_size: int | None = None  # the RAM that the driver may need for those
        self._env = env
        self._host_pids = host_pids
        self._last_context_size = last_context_size
        self._known = known
        self._is_kept = plan.repeats and not known
        self._users = gpu_users(peers)
        self._device: Device | None = None  # None if there is nothing to restore
        self._ready_loader = ExitStack()
        with ExitStack() as files:
            sink = files.enter_context(closing(RamFiles()))
            self._files = files.enter_context(closing(OpenBlobs(sink)))
            if self._users:
                self.memory = self._save = MemorySave(
                    self._users, self._files, env, phases, lock_seconds
                )
                self.must_keep_context = must_keep_context(self._save.ties, is_copy)
                self.has_restored_ranks = is_copy and guard.use_nccl(self._save.ties)
                with self._save.unmapped(
                    keep=plan.keeps, pack=self._is_kept, headroom=headroom, known=known
                ) as self._device:
                    self.give_up(plan, phases)
            self._close_files = files.pop_all().close

    def _bound_driver_copy(self) -> int:
        """The most that the driver will copy, once our own allocations are unmapped.

        We do not see all of the driver's memory, such as that of a program's code and textures.
        So without NVML's list or an earlier checkpoint, all that is in use may be ours.
        """
        if self.contexts:
            return self.contexts.total()
        if self._last_context_size:
            return max(self._last_context_size, self._save.left)
        return sizes.used_by_anyone(self._env).total()

    def give_up(self, plan: SleepPlan, phases: Phases) -> None:
        """Go on to a plan that gives up more."""
        if self.must_keep_context:
            plan = plan.keeping_context()
        if self._device and self._save.on_gpu > plan.keeps:
            self._save.unmap_more(plan.keeps, ram_headroom(), phases)
        if self._device and not self._save.on_gpu and self._driver_copy_size is None:
            # Only the contexts are left now, so this is the moment to measure them.
            self.contexts = sizes.listed_by_nvml(self._env, self._host_pids)
            self._driver_copy_size = self._bound_driver_copy()
        if self._device and plan.gives_up_context:
            require_ram(self._driver_copy_size or 0, ram_headroom())
            self._save.checkpoint(self._device, phases)
            self.contexts = self.contexts or sizes.checkpointed(self._device.processes)
        self.plan = plan
        with self._ready_loader.pop_all():  # keep the old loader until the new one is asked for
            if self._device:
                device = self._device
                gpus = {device.visible[it.gpu] for one in device.processes for it in one.regions}
                with_context = not plan.gives_up_context
                self._ready_loader.enter_context(ready_loader.kept(self._env, with_context, gpus))

    def restore(self, phases: Phases) -> KnownChunks | None:
        """Put the memory back. After NoRoom nothing is lost, and it can be tried again.

        Returns what the next sleep can compare with: what was `known`, or what this one has saved.
        A copy in RAM is dropped if RAM is short, or if most of the memory has changed since.
        """
        known = self._known
        written = self.memory.written_first if self.memory else 0
        has_room = ram_headroom() >= ((known and known.size_in_ram) or written)
        with ExitStack() as undo:
            if self._is_kept and self._device and written and has_room:
                known = KnownChunks(*self._save.saved_first(), self._files, size_in_ram=written)
                undo.callback(known.close)
            self._restore(phases)
            undo.pop_all()
        is_outdated = self.memory and self.memory.is_mostly_new  # as after new weights
        if self._known and self._known.size_in_ram and (is_outdated or not has_room):
            threading.Thread(target=self._known.close, daemon=True).start()
            return None
        return known

    def _restore(self, phases: Phases) -> None:
        if self._device is None:
            return self._close_files()
        with closing(Loader(self._env)) as loader:
            loader.load(self._device, self._save.blobs, self._files, phases)
            loader.attach(self._users, phases)
            self._device = None
            self._ready_loader.close()
        # Giving gigabytes back to the kernel takes a while, and nobody needs to wait for it.
        threading.Thread(target=self._close_files, daemon=True).start()

    def close(self) -> None:
        """Drop the saved memory, for an engine that ends in its sleep."""
        if self._device:
            self._device = None
            self._ready_loader.close()
        self._close_files()


def must_keep_context(processes: Sequence[Ties], is_copy: bool) -> bool:
    """Whether the driver must not checkpoint these processes for a sleep.

    A failure to bring ranks back would end the engine. So only a copy's ranks are checkpointed,
    since they have come back from a checkpoint once already.
    """
    return bool(guard.obstacle(processes)) or (guard.use_nccl(processes) and not is_copy)


def _huge_mount() -> int:
    """The descriptor of a new, unattached tmpfs with huge pages, or -1 if we may not make one.

    Writing to it is faster than to a memfd, whose huge pages the kernel must clear first.
    """
    syscall = C.CDLL(None).syscall
    context = syscall(C.c_long(_FSOPEN), b"tmpfs", C.c_long(_CLOEXEC))
    if context < 0:
        return -1
    try:
        steps = (
            (_SET_STRING, b"huge", b"always"),
            (_SET_STRING, b"size", b"0"),
            (_CREATE, None, None),
        )
        if any(syscall(C.c_long(_FSCONFIG), context, *step, C.c_long(0)) for step in steps):
            return -1
        return int(syscall(C.c_long(_FSMOUNT), context, C.c_long(_CLOEXEC), C.c_long(0)))
    finally:
        os.close(context)
