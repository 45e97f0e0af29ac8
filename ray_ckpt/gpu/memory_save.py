"""Moves an engine's GPU memory to files, for a capture or a sleep."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from ray_ckpt.errors import CheckpointError, EngineDied, NoRoom, NotCapturable
from ray_ckpt.gpu import guard, restore, staging
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.inside import inherited, nccl_steps, sharing, steps
from ray_ckpt.gpu.inside.state import Scan
from ray_ckpt.gpu.region_save import RegionSave
from ray_ckpt.gpu.sizes import BytesByGpu
from ray_ckpt.gpu.ties import Ties
from ray_ckpt.gpu.together import together
from ray_ckpt.gpu.unchanged import KnownChunks
from ray_ckpt.node import limits
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import close_all
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.device import Device, Process
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.threads import Group
from ray_ckpt.timing import Phases

LOCK_SECONDS = 20.0
_SLOWEST = 20e6  # bytes a second: the time limit of a save assumes no less
_PACKING_MEMORY = 256 << 20  # staging buffers on the GPU, at capture and at restore


class MemorySave:
    """Moves the allocator library's memory from the GPU to `files`."""

    def __init__(
        self,
        users: Sequence[Peer],
        files: OpenBlobs,
        env: Mapping[str, str],
        phases: Phases,
        lock_seconds: float | None = None,
    ) -> None:
        self._lock_seconds = lock_seconds
        self.ties = ties_of(users)
        self._users = self._unlocked = users
        self._files = files
        self._env = env
        self._phases = phases
        self._devices = Devices(env)
        self._kernels: dict[str, bytes] = {}
        self._file_numbers = itertools.count()
        self._saves: list[list[RegionSave]] = []  # for each process
        self._processes: list[Process] = []
        self._chunk_sizes: dict[str, list[int]] = {}  # as they are stored, by file
        self._unsaved_caches: dict[int, int] = {}  # their bytes, by index of the process
        self.blobs: list[Blob] = []  # those of the memory that is off the GPU
        self.written_first = 0  # the part of `written` that is no divided KV cache
        self.is_mostly_new = False  # whether less than half of that memory was known
        self.unused = 0  # bytes that were left out because they were declared unused
        self.left = 0  # bytes that the allocator library has left for the driver to copy
        self.allocated = BytesByGpu()  # with torch's cache, which is emptied and not saved

    @property
    def written(self) -> int:
        """The bytes in the files."""
        return sum(map(sum, self._chunk_sizes.values()))

    @property
    def on_gpu(self) -> int:
        """The bytes that have not been given up."""
        kept = sum(save.on_gpu for saves in self._saves for save in saves)
        return kept + sum(self._unsaved_caches.values())

    @contextmanager
    def unmapped(
        self,
        *,
        keep: int = 0,
        pack: bool = False,
        headroom: int | None = None,
        known: KnownChunks | None = None,
    ) -> Iterator[Device]:
        """Save and unmap the memory, and lock the processes. They keep their CUDA contexts.

        They stay like that after the block, unless an error here or in the block undoes it all.
        Up to `keep` bytes stay on the GPU. `pack` compresses the memory, and takes fingerprints by
        which a later sleep can leave out the chunks that are `known` then. `headroom` is the free
        RAM, if the files are in RAM.
        """
        with ExitStack() as undo:
            for peer in self._users:
                undo.callback(open_gate, peer)
            with self._phases("gpu.scan"):
                usages = together(lambda peer: inspect(peer, self._lock_seconds), self._users)
                self._accept(usages)
                self._saves = self._plan([it["regions"] for it in usages], pack, known)
            self._check_space(usages, headroom)
            with self._phases("gpu.save"):
                self._write_all(self._saves, pack and can_pack(self._devices, usages))
            self.written_first = self.written
            saves = [save for some in self._saves for save in some]
            stored = sum(save.found["stored"].count(1) for save in saves) * CHUNK
            self.is_mostly_new = 2 * sum(save.size for save in saves) > stored
            try:
                self._unmap_and_lock(keep)
                self.unmap_more(keep, headroom and headroom - self.written, self._phases)
                yield self._describe(self._processes)
            except Exception as error:
                if not isinstance(error, EngineDied):
                    self._undo(self._describe(self._processes), error)
                raise
            undo.pop_all()

    def unmap_more(self, keep: int, headroom: int | None, phases: Phases) -> None:
        """After `unmapped`, give up the rest of the weights, and then the KV cache, as needed."""
        self._phases = phases
        if self.on_gpu > keep and any(save.on_gpu for some in self._saves for save in some):
            self._unmap_and_lock(keep)
        for index in list(self._unsaved_caches) if self.on_gpu > keep else ():
            peer = self._users[index]
            try:
                with phases("gpu.scan"):
                    found = peer.call(steps.inspect_cache, timeout=120)
                saves = [[] if at != index else found for at in range(len(self._users))]
                planned = self._plan(saves, pack=False, known=None)
                if headroom is not None:
                    require_ram(sum(save.size for save in planned[index]), headroom)
                with phases("gpu.save"):
                    self._write_all(planned, pack=False)
                with phases("gpu.unmap"):
                    self._unmap(index, planned[index], keep=0)
            finally:
                with suppress(EngineDied):
                    _lock(peer)
            self._saves[index] += planned[index]
            del self._unsaved_caches[index]
            self._describe_unmapped()

    def saved_first(self) -> tuple[Device, list[Blob]]:
        """All memory that was saved with fingerprints, also where it has stayed on the GPU."""
        processes = []
        blobs = []
        for process, saves in zip(self._processes, self._saves, strict=True):
            processes.append(Process(pid=process.pid, gpus=process.gpus, regions=[]))
            for save in saves:
                count = len(save.found["allocations"])
                region, its_blobs = save.describe(count, self._files, self._chunk_sizes)
                processes[-1].regions.append(region)
                blobs += its_blobs
        return self._describe(processes), blobs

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

    def _accept(self, usages: list[steps.Usage]) -> None:
        """Take note of what `inspect` has found, unless it rules a save out."""
        for peer, ties, usage in zip(self._users, self.ties, usages, strict=True):
            if usage["regions"]:
                guard.require_private_memory(ties)
            if unknown := set(usage["uuids"]) - set(self._devices.uuids):
                raise NotCapturable(
                    f"Process {peer.pid} sees {', '.join(unknown)}, which CUDA_VISIBLE_DEVICES "
                    "did not give to the engine.",
                    fix="MIG is not supported; on a host with several GPU models, set "
                    "CUDA_DEVICE_ORDER=PCI_BUS_ID.",
                )
            gpus = [self._devices.uuids.index(uuid) for uuid in usage["uuids"]]
            self._processes.append(
                Process(
                    pid=peer.pid,
                    gpus=gpus,
                    regions=[],
                    is_python=usage["is_python"],
                    left_to_driver=usage["left"],
                )
            )
            self.allocated.update({gpus[at]: size for at, size in usage["allocated"].items()})
            self.allocated.update(
                {gpus[it["ordinal"]]: it["stack_size"] for it in usage["regions"]}
            )
        self.unused = sum(usage["unused"] for usage in usages)
        self.left = sum(sum(usage["left"].values()) for usage in usages)
        self._unsaved_caches = {at: it["cache"] for at, it in enumerate(usages) if it["cache"]}

    def _plan(
        self, regions: list[list[Scan]], pack: bool, known: KnownChunks | None
    ) -> list[list[RegionSave]]:
        """For each process, what to write of each of its regions."""

        def fingerprints(index: int) -> list[bytes]:
            if regions[index] and (pack or known):
                return self._users[index].call(steps.fingerprints)
            return [b""] * len(regions[index])

        prints = together(fingerprints, range(len(regions)))
        return [
            [
                RegionSave(it.pid, it.gpus[found["ordinal"]], found, its, known, self._file_numbers)
                for found, its in zip(of_process, prints_of_process, strict=True)
            ]
            for it, of_process, prints_of_process in zip(
                self._processes, regions, prints, strict=True
            )
        ]

    def _describe_unmapped(self) -> None:
        self.blobs = []
        for process, saves in zip(self._processes, self._saves, strict=True):
            process.regions = []
            for save in (it for it in saves if it.count):
                region, blobs = save.describe(save.count, self._files, self._chunk_sizes)
                process.regions.append(region)
                self.blobs += blobs

    def _describe(self, processes: list[Process]) -> Device:
        gpus = self._devices
        return Device(
            visible=gpus.uuids, hidden=gpus.hidden, processes=processes, kernels=self._kernels
        )

    def _check_space(self, usages: list[steps.Usage], headroom: int | None) -> None:
        saves = [save for some in self._saves for save in some]
        # Without free memory for the loader's context, the memory could not be put back.
        needs = dict.fromkeys(_gpus(self._devices, usages), staging.CONTEXT_SIZE)
        self._devices.require(needs, "the process that loads its memory back")
        if headroom is not None:
            require_ram(sum(save.size for save in saves), headroom)
        count = 2 * sum(len(save.files) for save in saves)
        if limits.allow_files(count + 512) < count:
            raise NoRoom(f"Saving GPU memory takes {count} open files.", fix="Raise `ulimit -n`.")

    def _write_all(self, saves: list[list[RegionSave]], pack: bool) -> None:
        """Write from all processes at once, since each GPU has its own PCIe link."""
        threads = Group("ray-ckpt-save")
        gpu_count = len({save.gpu for some in saves for save in some})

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
            self._chunk_sizes.update(zip(names, written, strict=True))
            self._kernels.update(kernels)

        for peer, regions in zip(self._users, saves, strict=True):
            if regions:
                threads.spawn(write, peer, regions)
        threads.join()

    def _unmap_and_lock(self, keep: int) -> None:
        if sum(map(len, self._saves)) > 1:  # only an engine with one region keeps a part of it
            keep = 0
        keep -= sum(self._unsaved_caches.values())
        # A rank whose kernel waits for one that is locked reaches its time limit, which undoes all.
        try:
            with self._phases("gpu.unmap"):
                together(lambda at: self._unmap(at, self._saves[at], keep), range(len(self._users)))
        finally:
            self._describe_unmapped()
        with self._phases("gpu.checkpoint"):
            # Lock all before any is checkpointed, since one may wait for another's GPU work.
            together(_lock, self._unlocked)
            self._unlocked = []

    def _unmap(self, index: int, saves: list[RegionSave], keep: int) -> None:
        for save in saves:
            save.count = save.count_to_keep(keep)
        counts = [save.count for save in saves]
        self._users[index].call(steps.unmap, LOCK_SECONDS, counts, timeout=4 * LOCK_SECONDS + 60)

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


def can_pack(devices: Devices, usages: list[steps.Usage]) -> bool:
    """Whether the GPUs have room for the buffers that pack and unpack the memory."""
    free = devices.free()
    regions = _gpus(devices, usages).items()
    return all(
        free[gpu] >= staging.CONTEXT_SIZE + _PACKING_MEMORY * count for gpu, count in regions
    )


def inspect(peer: Peer, lock_seconds: float | None = None) -> steps.Usage:
    seconds = lock_seconds or LOCK_SECONDS
    return peer.call(steps.inspect, seconds, timeout=6 * seconds + 120)


def _lock(peer: Peer) -> None:
    peer.call(steps.lock, LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 60)


def open_gate(peer: Peer) -> None:
    with suppress(EngineDied):
        peer.call(steps.open_gate)
