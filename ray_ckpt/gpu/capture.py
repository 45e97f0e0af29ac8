"""Takes an engine off the GPU: its memory goes to files, the rest to the driver's checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from ray_ckpt.channel import close_all
from ray_ckpt.errors import CheckpointError, EngineDied, NoRoom, NotCapturable
from ray_ckpt.gpu import layout, limits, staging
from ray_ckpt.gpu.host import Host
from ray_ckpt.gpu.restore import INSIDE, Loader
from ray_ckpt.snapshot.blobs import SHARD_SIZE, OpenBlobs
from ray_ckpt.snapshot.device import Device, Process, Region
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.snapshot.peer import Peer
from ray_ckpt.timing import Phases

LOCK_SECONDS = 20.0
_SLOWEST = 20e6  # bytes a second, for time limits


def estimate(peers: Sequence[Peer]) -> int:
    """The bytes of GPU memory that a capture would store, apart from the contexts.

    Raises NotCapturable where `park` would.
    """
    total = 0
    for peer in _users(peers):
        try:
            survey = _survey(peer)
        finally:
            _release(peer)
        total += survey["unseen"] + _stored(survey)
    return total


def park(
    peers: Sequence[Peer],
    files: OpenBlobs,
    env: Mapping[str, str],
    phases: Phases,
    *,
    headroom: int | None = None,
    tuning: Mapping[str, int] | None = None,
) -> tuple[Device | None, list[Blob]]:
    """Leave no process holding a GPU. A Loader brings them back.

    After an error they run as before; if that cannot be done, the error is EngineDied.
    `headroom` is the free RAM, if that is where the files are. `tuning` overrides the settings
    of `transfer.save`.
    """
    users = _users(peers)
    return _Parking(users, files, env, phases, tuning).run(headroom) if users else (None, [])


class _Parking:
    def __init__(
        self,
        users: Sequence[Peer],
        files: OpenBlobs,
        env: Mapping[str, str],
        phases: Phases,
        tuning: Mapping[str, int] | None,
    ) -> None:
        self._users, self._files, self._env, self._phases = users, files, env, phases
        self._host = Host(env)
        self._tuning = dict(tuning or {})
        self._blobs: list[Blob] = []

    def run(self, headroom: int | None) -> tuple[Device, list[Blob]]:
        with ExitStack() as undo:
            for peer in self._users:
                undo.callback(_release, peer)
            with self._phases("gpu.scan"):
                surveys = [_survey(peer) for peer in self._users]
            self._check_room(surveys, headroom)
            with self._phases("gpu.save"):
                processes = list(map(self._save, self._users, surveys))
            kernel = max(survey["kernel"] for survey in surveys)
            self._leave(processes, kernel)
            undo.pop_all()
        return self._describe(processes, kernel), self._blobs

    def _describe(self, processes: list[Process], kernel: bytes) -> Device:
        visible, hidden = self._host.uuids, self._host.hidden
        return Device(visible=visible, hidden=hidden, processes=processes, kernel=kernel)

    def _check_room(self, surveys: list[dict[str, Any]], headroom: int | None) -> None:
        for peer, survey in zip(self._users, surveys, strict=True):
            if strangers := set(survey["uuids"]) - set(self._host.uuids):
                raise NotCapturable(
                    f"Process {peer.pid} sees {', '.join(strangers)}, which CUDA_VISIBLE_DEVICES "
                    "did not give to the engine. MIG is not supported; on a host with several "
                    "GPU models, set CUDA_DEVICE_ORDER=PCI_BUS_ID."
                )
        # Without room for the loader's context, the memory could not be put back.
        used = {s["uuids"][region["ordinal"]] for s in surveys for region in s["regions"]}
        needs = {self._host.uuids.index(uuid): staging.CONTEXT_SIZE for uuid in used}
        self._host.require(needs, "the process that loads its memory back")
        size = sum(survey["unseen"] + _stored(survey) for survey in surveys)
        if headroom is not None and size > headroom:
            raise NoRoom(
                f"The GPU's memory needs {size >> 20} MiB of RAM, and {headroom >> 20} MiB are "
                "free. Free some, or raise the container's memory limit."
            )
        count = 2 * sum(_stored(s) // SHARD_SIZE + len(s["regions"]) for s in surveys)
        if limits.allow_files(count + 512) < count:
            raise NoRoom(f"Saving GPU memory takes {count} open files. Raise `ulimit -n`.")

    def _save(self, peer: Peer, survey: dict[str, Any]) -> Process:
        gpus = [self._host.uuids.index(uuid) for uuid in survey["uuids"]]
        regions = []
        for index, found in enumerate(survey["regions"]):
            blobs = self._plan_blobs(layout.sums_of_stored(found["sums"], found["stored"]))
            if blobs:
                self._write(peer, index, blobs)
            region = Region(
                gpu=gpus[found["ordinal"]],
                allocations=[(address, size) for address, size in found["allocations"]],
                stored=found["stored"],
                blobs=[blob.name for blob in blobs],
            )
            regions.append(region)
        return Process(pid=peer.pid, gpus=gpus, regions=regions)

    def _write(self, peer: Peer, index: int, blobs: list[Blob]) -> None:
        peer.call(f"{INSIDE}:reserve_files", len(blobs))
        limit, fds = 120 + len(blobs) * SHARD_SIZE / _SLOWEST, []
        try:
            for blob in blobs:
                fds.append(self._files.create(blob.name))
            peer.call(f"{INSIDE}:save", index, SHARD_SIZE, self._tuning, fds=fds, timeout=limit)
        finally:
            close_all(fds)

    def _plan_blobs(self, sums: bytes) -> list[Blob]:
        first, step = len(self._blobs), SHARD_SIZE // layout.CHUNK * 8
        for at in range(0, len(sums), step):
            name, part = f"device-{len(self._blobs):05}", sums[at : at + step]
            size = len(part) // 8 * layout.CHUNK
            self._blobs.append(Blob(name, "device", size, layout.CHUNK, part))
        return self._blobs[first:]

    def _leave(self, processes: list[Process], kernel: bytes) -> None:
        """Unmap, lock and checkpoint, or else put back what was taken."""
        touched: list[Process] = []
        try:
            with self._phases("gpu.unmap"):
                for peer, process in zip(self._users, processes, strict=True):
                    touched.append(process)
                    if not peer.call(f"{INSIDE}:unmap"):
                        touched.pop()
                        raise NotCapturable(
                            f"Process {peer.pid} allocated or freed GPU memory during capture. "
                            "Stop the threads that use the GPU in before_snapshot()."
                        )
            with self._phases("gpu.checkpoint"):
                # All are locked first, since one may wait for another's GPU work.
                for peer in self._users:
                    peer.call(f"{INSIDE}:lock", LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 60)
                for peer, process in zip(self._users, processes, strict=True):
                    self._checkpoint(peer, process)
        except CheckpointError as error:
            if touched:
                self._put_back(self._describe(touched, kernel), error)
            raise

    def _checkpoint(self, peer: Peer, process: Process) -> None:
        before = self._host.free()
        staged = process.driver_bytes = peer.call(f"{INSIDE}:checkpoint", timeout=1800)
        used = [region.gpu for region in process.regions]
        process.driver_memory = staging.needed_back(before, self._host.free(), staged, used)

    def _put_back(self, device: Device, cause: CheckpointError) -> None:
        try:
            with closing(Loader(self._env)) as loader:
                loader.load(device, self._blobs, self._files, Phases())
                loader.attach(self._users, Phases())
        except CheckpointError as error:
            raise EngineDied(f"{cause} Its GPU memory could not be put back: {error}") from error


def _users(peers: Sequence[Peer]) -> list[Peer]:
    return [peer for peer in peers if peer.call("ray_ckpt.gpu.holdings:devices")]


def _survey(peer: Peer) -> dict[str, Any]:
    return dict(peer.call(f"{INSIDE}:survey", LOCK_SECONDS, timeout=2 * LOCK_SECONDS + 120))


def _stored(survey: dict[str, Any]) -> int:
    return sum(int(region["stored"].count(1)) for region in survey["regions"]) * layout.CHUNK


def _release(peer: Peer) -> None:
    with suppress(EngineDied):
        peer.call(f"{INSIDE}:release")
