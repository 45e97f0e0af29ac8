"""The one state machine for sleep, which `Engine` and every kind of server share.

    awake --> resident --> standby --> asleep    sleep() goes right, by any number of steps
    resident, standby or asleep --> awake        wake()

A resident engine still has some or all of its weights on the GPU, and can give them up bit by bit.
Requests are paused before the engine leaves "awake", and go on once it is back. An engine that must
keep its CUDA contexts (see gpu/sleep.py) goes to standby whichever plan it is given.
"""

from __future__ import annotations

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.gpu import devices, sizes
from ray_ckpt.gpu.lock import gpu_lock
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.lifecycle.start import errors_worded_for, log
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.snapshot.device import Device
from ray_ckpt.timing import Phases, describe_phases

if TYPE_CHECKING:
    from ray_ckpt.gpu.inside import allocator, tiles
    from ray_ckpt.gpu.sleep import SavedGpuState
    from ray_ckpt.gpu.unchanged import KnownChunks
    from ray_ckpt.lifecycle.replica import Replica
    from ray_ckpt.lifecycle.tree import Tree
else:
    allocator = Unimported("ray_ckpt.gpu.inside.allocator")
    tiles = Unimported("ray_ckpt.gpu.inside.tiles")


class _DevicePart(msgspec.Struct):
    """One field of a manifest's State, which is much quicker to decode than all of them."""

    device: Device | None


class Sleeper(ABC):
    """Puts one engine to sleep and wakes it.

    Any number of threads may call it. A subclass says how the engine's requests are paused.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.changing = threading.RLock()  # locked while the engine goes to sleep or wakes
        self._plan: SleepPlan | None = None  # None while the engine is awake
        self._saved: SavedGpuState | None = None  # None while none of its memory has been moved
        self._allocations = sizes.BytesByGpu()  # what a sleep can free
        self._allocated = 0  # the part of those that the allocator library has
        self._unbacked = 0  # the part of that which a lazy KV cache has not taken
        self._cache = 0  # the part that such a cache has taken
        self._contexts = sizes.BytesByGpu()  # what stays on standby
        self._chunks: KnownChunks | None = None
        self._must_keep_context = False
        self._has_restored_ranks = False

    @abstractmethod
    def _running(self) -> Replica:
        """Raises if the engine has not started yet, or has been closed."""

    @abstractmethod
    def _pause(self, tree: Tree, plan: SleepPlan, timeout: float | None) -> None:
        """Make new requests wait, and give the running ones `timeout` seconds to finish."""

    @abstractmethod
    def _unpause(self, tree: Tree) -> None:
        """Undo `_pause`, even one that failed."""

    @property
    def can_pause_generation(self) -> bool:
        return False

    @property
    def is_sleeping(self) -> bool:
        """True if it is resident or on standby too."""
        return self._plan is not None

    def sleep(self, plan: SleepPlan, timeout: float | None) -> int | None:
        """Returns the bytes of GPU memory that it freed, or None if there was nothing to do.

        After an error other than EngineDied, the engine is in the state that it was in before.
        After Ctrl-C it is in that state too, unless its GPU memory had begun to move. The sleep is
        then completed first.
        """
        with self._locked_replica() as replica, ExitStack() as until_done:
            if replica.shares_gpu_memory or (self._saved and self._saved.must_keep_context):
                plan = plan.keeping_context()
            if self._plan and not plan.goes_beyond(self._plan):
                return None
            if plan.has_lazy_cache or plan.keeps:
                self.sizes()
                if not self._can_be_resident():
                    plan = msgspec.structs.replace(plan, keeps=0, has_lazy_cache=False)
            phases = Phases()
            unbacked = self._unbacked
            try:
                if not self._plan:
                    with phases("drain"):
                        self._pause(replica.tree, plan, timeout)
                    if plan.has_lazy_cache or plan.keeps or self._unbacked:
                        self._measure_allocations(replica)
                freed = self._unbacked - unbacked
                if self._saved or not 0 < self._allocated - self._unbacked <= plan.keeps:
                    with gpu_lock(replica.tree.launch.env, exclusive=False), phases("gpu"):
                        until_done.enter_context(_ctrl_c_delayed())
                        freed += self._give_up(replica, plan, phases)
            except EngineDied:
                _end(replica.tree)
                raise
            except BaseException:
                if not self._plan:
                    self._unpause(replica.tree)
                raise
            self._plan = self._saved.plan if self._saved else plan
            self._log("went to sleep", phases)
            return freed

    def wake(self) -> bool:
        """False if it was awake. After an error other than EngineDied it can be tried again."""
        with self._locked_replica() as replica, ExitStack() as until_done:
            tree = replica.tree
            if not self._plan:
                return False
            phases = Phases()
            if self._saved:
                with gpu_lock(tree.launch.env, exclusive=True), phases("gpu"):
                    until_done.enter_context(_ctrl_c_delayed())
                    try:
                        self._chunks = self._saved.restore(phases)
                    except EngineDied:
                        _end(tree)
                        raise
                self._saved = None
            with phases("hooks"):
                self._unpause(tree)
            self._plan = None
            self._log("woke", phases)
            return True

    def sizes(self) -> Sizes:
        """Every sleep measures the engine anew. Until the first one, this call measures it."""
        with self.changing:
            if not (self._plan or self._allocations or self._contexts):
                self._measure_awake(self._running())
            elif self._unbacked and not self._plan:
                self._measure_allocations(self._running())  # its KV cache may have grown
            memory = self._saved.memory if self._saved else None
            return Sizes(
                awake=max((self._allocations + self._contexts).values(), default=0),
                standby=max(self._contexts.values(), default=0),
                resident=self._resident_bytes(),
                resident_cache=min(self._cache, self._resident_bytes()),
                unbacked=self._unbacked,
                can_be_resident=self._can_be_resident(),
                can_pause_generation=self.can_pause_generation,
                saved_in_ram=memory.written if memory else 0,
                kept_in_ram=self._chunks.size_in_ram if self._chunks else 0,
                left_out=memory.unused if memory else 0,
                must_keep_context=self._must_keep_context,
                needs_gpus_alone=self._has_restored_ranks,
            )

    def close(self) -> None:
        """Free what is kept for a wake. Call it once the engine has ended."""
        with self.changing:
            if self._saved:
                self._saved.close()
            if self._chunks:
                self._chunks.close()

    @contextmanager
    def _locked_replica(self) -> Iterator[Replica]:
        """Keep out other sleeps and wakes, and word errors for the replica's front end."""
        with self.changing:
            replica = self._running()
            with errors_worded_for(replica.front_end):
                yield replica

    def _can_be_resident(self) -> bool:
        has_ranks = self._must_keep_context or self._has_restored_ranks
        return len(self._allocations) == 1 and not has_ranks

    def _resident_bytes(self) -> int:
        if self._saved:
            return self._saved.memory.on_gpu if self._saved.memory else 0
        return self._allocated - self._unbacked if self._plan else 0

    def _measure_allocations(self, replica: Replica) -> None:
        """For an engine on one GPU. This makes no call to CUDA, so the engine may be at work."""
        tree = replica.tree
        found = tree.call_gpu_code(tiles.sizes)
        self._allocated = sum(it["allocated"] for it in found)
        self._unbacked = sum(it["empty"] for it in found)
        self._cache = sum(it["cache"] for it in found)
        (gpu,) = self._allocations
        if not self._contexts:
            listed = sizes.listed_by_nvml(tree.launch.env, tree.host_pids())
            self._contexts = listed - sizes.BytesByGpu({gpu: self._allocated - self._unbacked})
        self._allocations[gpu] = self._allocated or self._allocations[gpu]

    def _give_up(self, replica: Replica, plan: SleepPlan, phases: Phases) -> int:
        from ray_ckpt.gpu.sleep import SavedGpuState

        tree = replica.tree
        if self._saved:
            had = self._resident_bytes()
            self._saved.give_up(plan, phases)
        else:
            chunks = self._snapshot_chunks(replica)
            self._saved = SavedGpuState(
                tree.gpu_peers(),
                tree.launch.env,
                plan,
                phases,
                host_pids=tree.host_pids(),
                headroom=ram_headroom(),
                known=chunks,
                last_context_size=self._last_context_size(replica),
                is_copy=replica.snapshot is not None,
            )
            self._must_keep_context = replica.shares_gpu_memory or self._saved.must_keep_context
            self._has_restored_ranks = self._saved.has_restored_ranks
            memory = self._saved.memory
            self._allocations = memory.allocated if memory else sizes.BytesByGpu()
            had = self._allocations.total() - self._unbacked
            if chunks and replica.snapshot and replica.snapshot.destination() != "ram":
                threading.Thread(target=chunks.read_ahead, daemon=True).start()
        self._contexts = self._saved.contexts or self._contexts
        freed = had - self._resident_bytes()
        return freed + self._contexts.total() if self._saved.plan.gives_up_context else freed

    def _last_context_size(self, replica: Replica) -> int:
        """The contexts' size at the last sleep, or else at the capture. It is 0 if unknown."""
        if not self._contexts and (device := _snapshot_device(replica)):
            return sizes.checkpointed(device.processes).total()
        return self._contexts.total()

    def _measure_awake(self, replica: Replica) -> None:
        """Take the sizes from the snapshot, and from NVML, which also sees later allocations."""
        tree = replica.tree
        listed = sizes.listed_by_nvml(tree.launch.env, tree.host_pids())
        if device := _snapshot_device(replica):
            self._allocations = sizes.unmapped(device.processes)
            self._contexts = sizes.checkpointed(device.processes)
            self._has_restored_ranks = any(it.communicator_memory for it in device.processes)
        elif not listed and devices.find(tree.launch.env):
            # Take the largest process, not the sum: a forked child reports its parent's
            # allocations too.
            for allocated in tree.call_gpu_code(allocator.allocated):
                self._allocations |= sizes.BytesByGpu(allocated)
        self._allocations |= listed - self._contexts
        self._must_keep_context = replica.shares_gpu_memory or _has_tied_processes(replica)

    def _snapshot_chunks(self, replica: Replica) -> KnownChunks | None:
        """The snapshot's GPU memory, which lets a sleep skip the chunks that have not changed.

        None unless the snapshot is on this node and has fingerprints (keyed hashes) of its chunks.
        """
        from ray_ckpt.gpu.unchanged import KnownChunks

        snapshot = replica.snapshot
        if snapshot and not self._chunks and (device := _snapshot_device(replica)):
            regions = (region for process in device.processes for region in process.regions)
            with suppress(CheckpointError, OSError):  # without it, all of the memory is copied
                if any(region.fingerprints for region in regions) and snapshot.destination():
                    self._chunks = KnownChunks(device, snapshot.manifest.blobs, snapshot)
        return self._chunks

    def _log(self, what: str, phases: Phases) -> None:
        report = phases.report()
        shown = " ".join(describe_phases(report))
        log.info("%s %s in %.2f s [%s]", self.name, what, report["total"], shown)


def _end(tree: Tree) -> None:
    """End an engine that has lost a process or GPU memory, so that the rest does not serve."""
    tree.sandbox.kill()
    tree.wait(30)


def _has_tied_processes(replica: Replica) -> bool:
    """Whether the first sleep will find that this awake engine must keep its contexts."""
    tree = replica.tree
    if replica.snapshot or not devices.find(tree.launch.env):  # a copy's capture has found no ties
        return False
    from ray_ckpt.gpu.inside import sharing
    from ray_ckpt.gpu.sleep import must_keep_context

    return must_keep_context(tree.call_gpu_code(sharing.ties), is_copy=False)


@contextmanager
def _ctrl_c_delayed() -> Iterator[None]:
    """Run the handler of a SIGINT only when the block has ended.

    The engine's processes go on moving GPU memory even if we stop waiting for them. So an
    interrupted sleep or wake could be neither undone nor repeated safely.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Python runs signal handlers only on the main thread
        return
    arrived: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, None)


def _snapshot_device(replica: Replica) -> Device | None:
    if not replica.snapshot:
        return None
    return msgspec.msgpack.decode(replica.snapshot.manifest.state, type=_DevicePart).device
