"""Puts a saved engine back on the GPU: the loader fills memory while the driver restores."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ray_ckpt.errors import EngineDied, NotCapturable, RestoreFailed
from ray_ckpt.gpu import feed, ready_loader
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.loader_client import LoaderProcess
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.gpu.together import together
from ray_ckpt.rpc.calls import Fds, Unimported
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import BlobSource
from ray_ckpt.snapshot.device import Device, Process
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.gpu.inside import nccl_steps, steps
else:
    nccl_steps = Unimported("ray_ckpt.gpu.inside.nccl_steps")
    steps = Unimported("ray_ckpt.gpu.inside.steps")

_SHORT_TRANSFER = 24 << 30  # this much crosses PCIe in about the time of the driver's restore
COLLECTIVE_SECONDS = 60.0  # for all ranks to suspend or resume their communicators


class Loader:
    """One job for the loader process. Make it early, since its CUDA context takes time to make."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._size = 0
        self._client = ready_loader.take(env)
        self._client.make_context()
        self._threads = self._client.threads
        self._copies_that_fit: int | None = None
        self._attached = self._closed = False
        self._ranks: set[int] = set()  # the PIDs of the processes that come back together
        self._driver_seconds: dict[int, float] = {}  # for each of those that has its context back

    def load(
        self, device: Device, blobs: Sequence[Blob], source: BlobSource, phases: Phases
    ) -> None:
        """Begin to allocate and fill the memory. Errors come from `attach`."""
        self._device = device
        ranks = {it.pid for it in device.processes if it.regions or it.communicator_memory}
        self._ranks = ranks if len(ranks) > 1 else set()
        self._size = sum(blob.size for blob in blobs)
        self._client.listen(phases)
        self._threads.spawn(self._feed, blobs, source)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause a short transfer to free its cores. It catches up during the driver's restore."""
        self._client.send(LoaderProcess.pause, self._size <= _SHORT_TRANSFER)
        try:
            yield
        finally:
            self._client.send(LoaderProcess.pause, False)

    def attach(self, peers: Iterable[Peer], phases: Phases, disposable: bool = False) -> None:
        """Give each process its GPU state and its memory, filled and checked.

        After NoRoom the processes are still saved, and another Loader may try. `disposable` gives
        up that guarantee for speed, for processes that can be made again, such as a snapshot's
        copy: they get their memory while it is still being filled. `peers` may yield the
        processes one by one, and the driver begins with each as soon as it is yielded.

        Of several ranks, none is unlocked before all have their contexts, and no gate opens
        before all have their memory.
        """
        with phases("gpu.wait_memory"):
            self._require_memory_for_driver(1 if disposable else 2)
        restored: list[Peer] = []
        try:
            seconds = self._restore_all(peers, restored, when_checked=not disposable)
            with phases("gpu.wait_fill"):
                self.wait()
        except Exception as error:
            if not (disposable or isinstance(error, EngineDied)):
                together(_unmap_again, [peer for peer in restored if peer.pid in self._ranks])
            raise
        with_nccl = {it.pid for it in self._device.processes if it.communicator_memory}
        if with_nccl:
            with phases("gpu.nccl"):
                ranks = [peer for peer in restored if peer.pid in with_nccl]
                together(_resume_communicators, ranks, collective=True)
        together(lambda peer: peer.call(steps.resume), restored)
        driver_seconds = [*self._driver_seconds.values(), *(one["driver"] for one in seconds)]
        phases.add("gpu.driver", max(driver_seconds))
        phases.add("gpu.map", max(one["map"] for one in seconds))
        self._attached = True

    def wait(self) -> None:
        """Wait until the memory is filled and checked."""
        self._threads.wait_for(lambda: self._client.checked)

    def close(self) -> None:
        """End the job. After a failure, wait until its memory is free for a cold start."""
        if not self._closed:
            self._closed = True
            ready_loader.give_back(self._env, self._client, self._attached)

    def _restore_all(
        self, peers: Iterable[Peer], begun: list[Peer], when_checked: bool
    ) -> list[dict[str, float]]:
        """Adds each process to `begun` as its restore begins. Returns the times of each."""
        waiting = {process.pid: process for process in self._device.processes}
        seconds: list[dict[str, float]] = []
        threads: list[threading.Thread] = []
        try:
            for peer in peers:
                if process := waiting.pop(peer.pid, None):
                    begun.append(peer)
                    job = peer, process, when_checked, seconds
                    threads.append(self._threads.spawn(self._restore, *job))
            if waiting:
                raise RestoreFailed(f"Process {min(waiting)}, which used the GPU, is gone.")
            self._threads.wait_for(lambda: len(seconds) == len(threads))
        except BaseException:
            self._client.process.kill()  # or a process would wait for memory that never comes
            raise
        finally:
            for thread in threads:
                thread.join()
        return seconds

    def _feed(self, blobs: Sequence[Blob], source: BlobSource) -> None:
        device = self._device
        self._devices = Devices(self._env)
        self._pairs = self._devices.pairs(device.visible, device.hidden)
        needs = _needs(device, regions=True)
        self._devices.require(needs, "the snapshot")
        free = self._devices.free()
        ordered = feed.send_plan(self._client, device, blobs, self._devices.uuids)
        with self._threads.changed:
            fits = (free[gpu] // (need + CONTEXT_SIZE) for gpu, need in needs.items())
            self._copies_that_fit = min(fits, default=0)
            self._threads.changed.notify_all()
        gpus = {region.gpu for process in device.processes for region in process.regions}
        feed.send_blobs(self._client, ordered, source, len(gpus))

    def _require_memory_for_driver(self, enough_copies: int) -> None:
        """A failed cuCheckpointProcessRestore cannot be retried, so check free memory first.

        Where several copies would fit, there is no need to wait for the loader's allocations.
        """
        self._threads.wait_for(lambda: self._copies_that_fit is not None)
        if (self._copies_that_fit or 0) < enough_copies:
            self._threads.wait_for(lambda: self._client.allocated)
            self._devices.require(_needs(self._device, regions=False), "the engine's context")

    def _restore(
        self, peer: Peer, process: Process, when_checked: bool, seconds: list[dict[str, float]]
    ) -> None:
        expected = [self._devices.uuids[gpu] for gpu in process.gpus]
        if process.pid in self._ranks:
            self._restore_context_with_others(peer)
        ours, theirs = socket.socketpair()
        with theirs, self._devices.restoring(self._pairs):
            with ours:
                engine = Fds([ours.fileno()])
                self._client.send(LoaderProcess.hand_over, process.pid, when_checked, engine)
            arguments = self._pairs, expected, Fds([theirs.fileno()])
            seconds.append(peer.call(steps.restore, *arguments, timeout=600))

    def _restore_context_with_others(self, peer: Peer) -> None:
        """Returns when every rank has its context back."""
        began = time.perf_counter()
        with self._devices.restoring(self._pairs):
            peer.call(steps.restore_context, self._pairs, timeout=600)
        with self._threads.changed:
            self._driver_seconds[peer.pid] = time.perf_counter() - began
            self._threads.changed.notify_all()
        self._threads.wait_for(lambda: len(self._driver_seconds) == len(self._ranks))


def _unmap_again(peer: Peer) -> None:
    with suppress(NotCapturable):  # it keeps the memory, which the next attempt replaces
        peer.call(steps.unmap_again, timeout=180)


def _resume_communicators(peer: Peer) -> None:
    peer.call(nccl_steps.resume_communicators, timeout=COLLECTIVE_SECONDS)


def _needs(device: Device, *, regions: bool) -> Counter[int]:
    needs: Counter[int] = Counter()
    for process in device.processes:
        needs.update(process.driver_memory)
        needs.update(process.communicator_memory)
        for region in process.regions:
            needs[region.gpu] += region.stack_size + region.size * regions
    return needs
