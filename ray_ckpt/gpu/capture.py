"""Takes an engine off the GPU: its memory goes to files, the rest to the driver's checkpoint."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from ray_ckpt.errors import CheckpointError, EngineDied, NoRoom, NotCapturable
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu import staging
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.inside import inherited, steps
from ray_ckpt.gpu.region_save import RegionSave
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.unchanged import SnapshotChunks
from ray_ckpt.node import limits
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import close_all
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.device import Device, Process, Region
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.threads import Group
from ray_ckpt.timing import Phases

LOCK_SECONDS = 20.0
_SLOWEST = 20e6  # bytes a second, for time limits
_PACKING_MEMORY = 256 << 20  # staging buffers on the GPU, at capture and at restore


def estimate(peers: Sequence[Peer]) -> int:
    """The bytes of GPU memory that a capture would store, apart from the contexts.

    Raises NotCapturable where `save` would.
    """
    total = 0
    for peer in _users(peers):
        try:
            usage = _inspect(peer)
        finally:
            _allow_frees(peer)
        total += usage["unseen"] + _stored(usage)
    return total


def save(
    peers: Sequence[Peer],
    files: OpenBlobs,
    env: Mapping[str, str],
    phases: Phases,
    *,
    headroom: int | None = None,
    keep_context: bool = False,
    pack: bool = False,
    snapshot: SnapshotChunks | None = None,
) -> tuple[Device | None, list[Blob]]:
    """Leave no process holding a GPU. A Loader brings them back.

    After an error they run as before; if that cannot be done, the error is EngineDied.
    `headroom` is the free RAM, if that is where the files are. With `keep_context` the processes
    keep their CUDA contexts, locked, and give up only the allocator library's memory.
    `pack` also takes the fingerprints by which a later save can leave out what `snapshot` has.
    """
    if not (users := _users(peers)):
        return None, []
    return _Save(users, files, env, phases, keep_context).run(headroom, pack, snapshot)


def checkpoint(peers: Sequence[Peer], processes: Sequence[Process], devices: Devices) -> None:
    """Have the driver move the contexts of locked processes into their RAM."""
    by_pid = {peer.pid: peer for peer in peers}
    for process in processes:
        if not process.driver_memory:  # else an earlier attempt got this far
            before = devices.free()
            staged = process.driver_bytes = by_pid[process.pid].call(steps.checkpoint, timeout=1800)
            used = [region.gpu for region in process.regions]
            process.driver_memory = staging.needed_back(before, devices.free(), staged, used)


class _Save:
    def __init__(
        self,
        users: Sequence[Peer],
        files: OpenBlobs,
        env: Mapping[str, str],
        phases: Phases,
        keep_context: bool,
    ) -> None:
        self._users, self._files, self._env, self._phases = users, files, env, phases
        self._devices, self._keep_context = Devices(env), keep_context
        self._blobs: list[Blob] = []
        self._kernels: dict[str, bytes] = {}
        self._numbers = itertools.count()

    def run(
        self, headroom: int | None, pack: bool, snapshot: SnapshotChunks | None
    ) -> tuple[Device, list[Blob]]:
        with ExitStack() as undo:
            for peer in self._users:
                undo.callback(_allow_frees, peer)
            with self._phases("gpu.scan"):
                usages = [_inspect(peer) for peer in self._users]
                saves = [
                    self._plan(*pair, pack, snapshot)
                    for pair in zip(self._users, usages, strict=True)
                ]
            self._check_space(usages, [save for some in saves for save in some], headroom)
            with self._phases("gpu.save"):
                sizes = self._write_all(saves, self._gpus(usages), pack)
            processes = list(map(partial(self._process, sizes), self._users, usages, saves))
            self._checkpoint_all(processes)
            undo.pop_all()
        return self._describe(processes), self._blobs

    def _plan(
        self, peer: Peer, usage: steps.Usage, pack: bool, snapshot: SnapshotChunks | None
    ) -> list[RegionSave]:
        found = usage["regions"]
        wanted = found and (pack or snapshot)
        prints = peer.call(steps.fingerprints) if wanted else [b""] * len(found)
        pairs = zip(found, prints, strict=True)
        return [RegionSave(peer.pid, *pair, snapshot, self._numbers) for pair in pairs]

    def _gpus(self, usages: list[steps.Usage]) -> set[int]:
        used = (usage["uuids"][one["ordinal"]] for usage in usages for one in usage["regions"])
        return set(map(self._devices.uuids.index, used))

    def _describe(self, processes: list[Process]) -> Device:
        visible, hidden = self._devices.uuids, self._devices.hidden
        return Device(visible=visible, hidden=hidden, processes=processes, kernels=self._kernels)

    def _check_space(
        self, usages: list[steps.Usage], saves: list[RegionSave], headroom: int | None
    ) -> None:
        for peer, usage in zip(self._users, usages, strict=True):
            if unknown := set(usage["uuids"]) - set(self._devices.uuids):
                raise NotCapturable(
                    f"Process {peer.pid} sees {', '.join(unknown)}, which CUDA_VISIBLE_DEVICES "
                    "did not give to the engine. MIG is not supported; on a host with several "
                    "GPU models, set CUDA_DEVICE_ORDER=PCI_BUS_ID."
                )
        # Without free memory for the loader's context, the memory could not be put back.
        needs = dict.fromkeys(self._gpus(usages), staging.CONTEXT_SIZE)
        self._devices.require(needs, "the process that loads its memory back")
        size = sum(usage["unseen"] for usage in usages) + sum(save.size for save in saves)
        if headroom is not None and size > headroom:
            raise NoRoom(
                f"The GPU's memory needs {size >> 20} MiB of RAM, and {headroom >> 20} MiB are "
                "free. Free some, or raise the container's memory limit."
            )
        count = 2 * sum(len(save.files) for save in saves)
        if limits.allow_files(count + 512) < count:
            raise NoRoom(f"Saving GPU memory takes {count} open files. Raise `ulimit -n`.")

    def _write_all(
        self, saves: list[list[RegionSave]], gpus: set[int], pack: bool
    ) -> dict[str, list[int]]:
        """Every process at once, since each GPU has its own link. Returns chunk sizes by file."""
        threads, sizes = Group("ray-ckpt-save"), dict[str, list[int]]()
        if pack:
            free, needed = (
                self._devices.free(),
                staging.CONTEXT_SIZE + _PACKING_MEMORY * sum(map(bool, saves)),
            )
            pack = all(free[gpu] >= needed for gpu in gpus)

        def write(peer: Peer, regions: list[RegionSave]) -> None:
            names, fds = [name for region in regions for name in region.files], Fds()
            peer.call(steps.reserve_files, len(names))
            limit = 120 + sum(region.size for region in regions) / _SLOWEST
            try:
                fds.extend(map(self._files.create, names))
                orders = [region.order(pack) for region in regions]
                written, kernels = peer.call(steps.save, orders, len(gpus), fds, timeout=limit)
            finally:
                close_all(fds)
            sizes.update(zip(names, written, strict=True))
            self._kernels.update(kernels)

        for peer, regions in zip(self._users, saves, strict=True):
            if regions:
                threads.spawn(write, peer, regions)
        threads.join()
        return sizes

    def _process(
        self, sizes: dict[str, list[int]], peer: Peer, usage: steps.Usage, saves: list[RegionSave]
    ) -> Process:
        gpus, regions = [self._devices.uuids.index(uuid) for uuid in usage["uuids"]], []
        for save in saves:
            self._blobs += (blobs := save.blobs(self._files, sizes))
            region = Region(
                gpu=gpus[save.found["ordinal"]],
                allocations=[(address, size) for address, size in save.found["allocations"]],
                stored=save.found["stored"],
                blobs=[blob.name for blob in blobs],
                fingerprints=save.fingerprints,
                stack_size=save.found["stack_size"],
            )
            regions.append(region)
        return Process(pid=peer.pid, gpus=gpus, regions=regions)

    def _checkpoint_all(self, processes: list[Process]) -> None:
        """Unmap, lock and checkpoint, or else put back what was taken."""
        touched: list[Process] = []
        try:
            with self._phases("gpu.unmap"):
                for peer, process in zip(self._users, processes, strict=True):
                    touched.append(process)
                    if not peer.call(steps.unmap, LOCK_SECONDS, timeout=4 * LOCK_SECONDS + 60):
                        touched.pop()
                        raise NotCapturable(
                            f"Process {peer.pid} allocated or freed GPU memory during capture, or "
                            "began long work.",
                            fix=if_hooks("Stop its GPU threads in before_snapshot()."),
                        )
            with self._phases("gpu.checkpoint"):
                # All are locked first, since one may wait for another's GPU work.
                for peer in self._users:
                    peer.call(steps.lock, LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 60)
                if not self._keep_context:
                    checkpoint(self._users, processes, self._devices)
        except CheckpointError as error:
            if touched:
                self._undo(self._describe(touched), error)
            raise

    def _undo(self, device: Device, cause: CheckpointError) -> None:
        try:
            with closing(Loader(self._env)) as loader:
                loader.load(device, self._blobs, self._files, Phases())
                loader.attach(self._users, Phases())
        except CheckpointError as error:
            raise EngineDied(f"{cause} Its GPU memory could not be put back: {error}") from error


def _users(peers: Sequence[Peer]) -> list[Peer]:
    return [peer for peer in peers if peer.call(inherited.needs_checkpoint)]


def _inspect(peer: Peer) -> steps.Usage:
    return peer.call(steps.inspect, LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 120)


def _stored(usage: steps.Usage) -> int:
    return sum(region["stored"].count(1) for region in usage["regions"]) * CHUNK


def _allow_frees(peer: Peer) -> None:
    with suppress(EngineDied):
        peer.call(steps.allow_frees)
