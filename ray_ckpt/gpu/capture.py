"""Takes an engine off the GPU. We write its memory to files, and the driver saves its contexts."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from ray_ckpt.errors import CheckpointError, EngineDied, NoRoom, NotCapturable
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu import guard, restore, staging
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.inside import inherited, nccl_steps, sharing, steps
from ray_ckpt.gpu.region_save import RegionSave
from ray_ckpt.gpu.sizes import BytesByGpu, listed_by_nvml
from ray_ckpt.gpu.ties import Ties
from ray_ckpt.gpu.together import together
from ray_ckpt.gpu.unchanged import KnownChunks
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
_SLOWEST = 20e6  # bytes a second: the time limit of a save assumes no less
_PACKING_MEMORY = 256 << 20  # staging buffers on the GPU, at capture and at restore
# The packed size of this much GPU memory is estimated from a sample of its chunks, to within about
# 0.5%. For less, the size before packing is close enough.
_WORTH_SAMPLING = 4 << 30
_SAMPLES = 1024


class Estimate(NamedTuple):
    """What a capture would do with the GPU memory, in bytes."""

    stored: int  # what we write to files, after packing
    by_driver: int  # what the driver copies into the processes' RAM; it may be too low
    unused: int  # what is left out because it was declared unused, such as cache pools
    uses_nccl: bool  # whether it would suspend the communicators of several ranks


def estimate(peers: Sequence[Peer], env: Mapping[str, str], host_pids: Collection[int]) -> Estimate:
    """Raises NotCapturable where `save` would. `host_pids` are the PIDs that the owner sees."""
    users = gpu_users(peers)
    guard.require_no_obstacle(ties := ties_of(users))

    def stored_by(index: int) -> int:
        size = _stored(usages[index])
        if size >= _WORTH_SAMPLING and _can_pack(Devices(env), usages):
            return users[index].call(steps.packed_size, _SAMPLES)
        return size

    with ExitStack() as afterwards:
        for peer in users:
            afterwards.callback(_allow_frees, peer)
        usages = together(_inspect, users)
        stored = sum(together(stored_by, range(len(users))))
    regions = (region for usage in usages for region in usage["regions"])
    # The threads' stacks are freed before the driver's checkpoint, like our own allocations.
    ours = sum(len(region["stored"]) * CHUNK + region["stack_size"] for region in regions)
    listed = listed_by_nvml(env, host_pids).total() if users else 0
    by_driver = max(listed - ours, sum(usage["unseen"] for usage in usages))
    unused = sum(usage["unused"] for usage in usages)
    return Estimate(stored, by_driver, unused, guard.use_nccl(ties))


def save(
    peers: Sequence[Peer],
    files: OpenBlobs,
    env: Mapping[str, str],
    phases: Phases,
    *,
    pack: bool = False,
) -> tuple[Device | None, list[Blob]]:
    """Take every process off the GPU, for a snapshot. A Loader brings them back.

    After an error they run as before; if that cannot be done, the error is EngineDied.
    """
    if not (users := gpu_users(peers)):
        return None, []
    saving = MemorySave(users, files, env, phases)
    guard.require_no_obstacle(saving.ties)
    with saving.unmapped(pack=pack) as device:
        saving.checkpoint(device, phases)
    return device, saving.blobs


class MemorySave:
    """Moves the allocator library's memory from the GPU to `files`."""

    def __init__(
        self, users: Sequence[Peer], files: OpenBlobs, env: Mapping[str, str], phases: Phases
    ) -> None:
        self.ties = ties_of(users)
        self._users = users
        self._files = files
        self._env = env
        self._phases = phases
        self._devices = Devices(env)
        self._kernels: dict[str, bytes] = {}
        self._file_numbers = itertools.count()
        self.blobs: list[Blob] = []
        self.written = 0  # bytes in the files
        self.stored = 0  # bytes that are not zeros, whether they were written or known already
        self.unused = 0  # bytes that were left out because they were declared unused
        self.unseen = 0  # bytes that torch got from another allocator, which the driver must copy
        self.freed = BytesByGpu()  # this includes torch's cache, which is emptied and not saved

    @contextmanager
    def unmapped(
        self,
        *,
        pack: bool = False,
        headroom: int | None = None,
        known: KnownChunks | None = None,
    ) -> Iterator[Device]:
        """Save and unmap the memory, and lock the processes. They keep their CUDA contexts.

        They stay like that after the block, unless an error here or in the block undoes it all.
        `pack` compresses the memory, and takes fingerprints by which a later sleep can leave out
        the chunks that are `known` then. `headroom` is the free RAM, if the files are in RAM.
        """
        with ExitStack() as undo:
            for peer in self._users:
                undo.callback(_allow_frees, peer)
            with self._phases("gpu.scan"):
                usages = together(_inspect, self._users)
                saves = self._plan(usages, pack, known)
            for ties, usage in zip(self.ties, usages, strict=True):
                if usage["regions"]:
                    guard.require_private_memory(ties)
            self.unused = sum(usage["unused"] for usage in usages)
            self.unseen = sum(usage["unseen"] for usage in usages)
            self._check_space(usages, [save for some in saves for save in some], headroom)
            with self._phases("gpu.save"):
                pack = pack and _can_pack(self._devices, usages)
                sizes = self._write_all(saves, len(_gpus(self._devices, usages)), pack)
            processes = list(map(partial(self._process, sizes), self._users, usages, saves))
            touched: list[Process] = []
            try:
                self._unmap_and_lock(processes, touched)
                yield self._describe(processes)
            except Exception as error:
                if touched and not isinstance(error, EngineDied):
                    self._undo(self._describe(touched), error)
                raise
            undo.pop_all()

    def checkpoint(self, device: Device, phases: Phases) -> None:
        """After `unmapped`, have the driver move the contexts into the processes' RAM."""
        guard.require_no_obstacle(self.ties)
        if guard.use_nccl(self.ties):
            with phases("gpu.nccl"):
                self._suspend_communicators(device.processes)
        with phases("gpu.checkpoint"):
            for peer, process in zip(self._users, device.processes, strict=True):
                if process.driver_memory:
                    continue  # an earlier attempt got this far
                before = self._devices.free()
                process.driver_bytes = peer.call(steps.checkpoint, timeout=1800)
                used = [region.gpu for region in process.regions]
                process.driver_memory = staging.needed_back(
                    before, self._devices.free(), process.driver_bytes, used
                )

    def _suspend_communicators(self, processes: Sequence[Process]) -> None:
        """Suspend NCCL in all ranks. `Loader.attach` resumes it, also after an error here."""

        def suspend(index: int) -> None:
            process = processes[index]
            # Mark it before the call, so that it is resumed even if the call fails halfway.
            for communicator in self.ties[index]["communicators"]:
                process.communicator_memory.setdefault(process.gpus[communicator["ordinal"]], 0)
            limit = restore.COLLECTIVE_SECONDS
            freed = self._users[index].call(nccl_steps.suspend_communicators, timeout=limit)
            process.communicator_memory |= {process.gpus[at]: size for at, size in freed.items()}

        ranks = [index for index, ties in enumerate(self.ties) if ties["communicators"]]
        together(suspend, ranks, collective=True)

    def _plan(
        self, usages: list[steps.Usage], pack: bool, known: KnownChunks | None
    ) -> list[list[RegionSave]]:
        """For each process, what to write of each of its regions."""

        def fingerprints(index: int) -> list[bytes]:
            if (found := usages[index]["regions"]) and (pack or known):
                return self._users[index].call(steps.fingerprints)
            return [b""] * len(found)

        prints = together(fingerprints, range(len(usages)))
        return [
            [
                RegionSave(peer.pid, *pair, known, self._file_numbers)
                for pair in zip(usage["regions"], of_process, strict=True)
            ]
            for peer, usage, of_process in zip(self._users, usages, prints, strict=True)
        ]

    def _describe(self, processes: list[Process]) -> Device:
        gpus = self._devices
        return Device(
            visible=gpus.uuids, hidden=gpus.hidden, processes=processes, kernels=self._kernels
        )

    def _check_space(
        self, usages: list[steps.Usage], saves: list[RegionSave], headroom: int | None
    ) -> None:
        for peer, usage in zip(self._users, usages, strict=True):
            if unknown := set(usage["uuids"]) - set(self._devices.uuids):
                raise NotCapturable(
                    f"Process {peer.pid} sees {', '.join(unknown)}, which CUDA_VISIBLE_DEVICES "
                    "did not give to the engine.",
                    fix="MIG is not supported; on a host with several GPU models, set "
                    "CUDA_DEVICE_ORDER=PCI_BUS_ID.",
                )
        # Without free memory for the loader's context, the memory could not be put back.
        needs = dict.fromkeys(_gpus(self._devices, usages), staging.CONTEXT_SIZE)
        self._devices.require(needs, "the process that loads its memory back")
        if headroom is not None:
            require_ram(sum(save.size for save in saves), headroom)
        count = 2 * sum(len(save.files) for save in saves)
        if limits.allow_files(count + 512) < count:
            raise NoRoom(f"Saving GPU memory takes {count} open files.", fix="Raise `ulimit -n`.")

    def _write_all(
        self, saves: list[list[RegionSave]], gpu_count: int, pack: bool
    ) -> dict[str, list[int]]:
        """Write from all processes at once, since each GPU has its own PCIe link.

        Returns the stored size of each chunk, by file.
        """
        threads = Group("ray-ckpt-save")
        sizes: dict[str, list[int]] = {}

        def write(peer: Peer, regions: list[RegionSave]) -> None:
            names = [name for region in regions for name in region.files]
            fds = Fds()
            peer.call(limits.allow_files, len(names))
            limit = 120 + sum(region.size for region in regions) / _SLOWEST
            try:
                fds.extend(map(self._files.create, names))
                orders = [region.order(pack) for region in regions]
                written, kernels = peer.call(steps.save, orders, gpu_count, fds, timeout=limit)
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
        gpus = [self._devices.uuids.index(uuid) for uuid in usage["uuids"]]
        self.freed.update({gpus[ordinal]: size for ordinal, size in usage["allocated"].items()})
        regions = []
        for save in saves:
            self.blobs += (blobs := save.blobs(self._files, sizes))
            region = Region(
                gpu=gpus[save.found["ordinal"]],
                allocations=[(address, size) for address, size in save.found["allocations"]],
                stored=save.found["stored"],
                blobs=[blob.name for blob in blobs],
                fingerprints=save.fingerprints,
                stack_size=save.found["stack_size"],
            )
            regions.append(region)
            self.written += sum(sum(sizes[name]) for name in save.files)
            self.stored += region.stored.count(1) * CHUNK
            self.freed[region.gpu] += region.stack_size
        return Process(pid=peer.pid, gpus=gpus, regions=regions)

    def _unmap_and_lock(self, processes: list[Process], touched: list[Process]) -> None:
        """Adds to `touched` the processes whose memory must be put back after an error."""

        def unmap(index: int) -> None:
            peer = self._users[index]
            touched.append(processes[index])
            if not peer.call(steps.unmap, LOCK_SECONDS, timeout=4 * LOCK_SECONDS + 60):
                touched.remove(processes[index])
                raise NotCapturable(
                    f"Process {peer.pid} allocated or freed GPU memory during capture, or began "
                    "long work.",
                    fix=if_hooks("Stop its GPU threads in before_snapshot()."),
                )

        def lock(peer: Peer) -> None:
            peer.call(steps.lock, LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 60)

        # A rank whose kernel waits for one that is locked reaches its time limit, which undoes all.
        with self._phases("gpu.unmap"):
            together(unmap, range(len(processes)))
        with self._phases("gpu.checkpoint"):
            # Lock all before any is checkpointed, since one may wait for another's GPU work.
            together(lock, self._users)

    def _undo(self, device: Device, cause: Exception) -> None:
        try:
            with closing(restore.Loader(self._env)) as loader:
                loader.load(device, self.blobs, self._files, Phases())
                loader.attach(self._users, Phases())
        except Exception as error:
            first = cause if isinstance(cause, CheckpointError) else CheckpointError(repr(cause))
            raise EngineDied(
                f"{first.problem.removesuffix('.')}. Its GPU memory could not be put back: {error}",
                fix=first.fix_for,
            ) from error


def gpu_users(peers: Sequence[Peer]) -> list[Peer]:
    uses_gpu = together(lambda peer: peer.call(inherited.needs_checkpoint), peers)
    return list(itertools.compress(peers, uses_gpu))


def ties_of(users: Sequence[Peer]) -> list[Ties]:
    return together(lambda peer: peer.call(sharing.ties), users)


def require_ram(size: int, headroom: int) -> None:
    if size > headroom:
        raise NoRoom(
            f"The GPU's memory needs up to {size >> 20} MiB of RAM, and {headroom >> 20} MiB are "
            "free.",
            fix="Free some, or raise the container's memory limit.",
        )


def _gpus(devices: Devices, usages: list[steps.Usage]) -> Counter[int]:
    """How many regions lie on each GPU that has any."""
    used = Counter(usage["uuids"][one["ordinal"]] for usage in usages for one in usage["regions"])
    return Counter({gpu: used[uuid] for gpu, uuid in enumerate(devices.uuids) if uuid in used})


def _can_pack(devices: Devices, usages: list[steps.Usage]) -> bool:
    """Whether the GPUs have room for the buffers that pack and unpack the memory."""
    free = devices.free()
    regions = _gpus(devices, usages).items()
    return all(
        free[gpu] >= staging.CONTEXT_SIZE + _PACKING_MEMORY * count for gpu, count in regions
    )


def _inspect(peer: Peer) -> steps.Usage:
    return peer.call(steps.inspect, LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 120)


def _stored(usage: steps.Usage) -> int:
    return sum(region["stored"].count(1) for region in usage["regions"]) * CHUNK


def _allow_frees(peer: Peer) -> None:
    with suppress(EngineDied):
        peer.call(steps.allow_frees)
