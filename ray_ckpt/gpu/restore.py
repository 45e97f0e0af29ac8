"""Puts a saved engine back on the GPU: the loader fills memory while the driver restores."""

import socket
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu import feed, ready_loader
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.loader.protocol import Orders
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.rpc.calls import Fds, Unimported
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import BlobSource
from ray_ckpt.snapshot.device import Device, Process
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.gpu.inside import steps
else:
    steps = Unimported("ray_ckpt.gpu.inside.steps")

_SHORT_TRANSFER = 24 << 30  # this much crosses PCIe in about the time of the driver's restore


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

    def load(
        self, device: Device, blobs: Sequence[Blob], source: BlobSource, phases: Phases
    ) -> None:
        """Begin to allocate and fill the memory. Errors come from `attach`."""
        self._device = device
        self._size = sum(blob.size for blob in blobs)
        self._client.listen(phases)
        self._threads.spawn(self._feed, blobs, source)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause a short transfer to free its cores. It catches up during the driver's restore."""
        self._client.send(Orders.pause, self._size <= _SHORT_TRANSFER)
        try:
            yield
        finally:
            self._client.send(Orders.pause, False)

    def attach(self, peers: Iterable[Peer], phases: Phases, disposable: bool = False) -> None:
        """Give each process its GPU state and its memory, filled and checked.

        After NoRoom the processes are still saved, and another Loader may try. `disposable` gives
        up that guarantee for speed, for processes that can be made again, such as a snapshot's
        copy: they get their memory while it is still being filled. `peers` may yield the
        processes one by one, and the driver begins with each as soon as it is yielded.
        """
        with phases("gpu.wait_memory"):
            self._require_memory_for_driver(1 if disposable else 2)
        waiting = {process.pid: process for process in self._device.processes}
        seconds: list[dict[str, float]] = []
        threads: dict[Peer, threading.Thread] = {}
        try:
            for peer in peers:
                if process := waiting.pop(peer.pid, None):
                    job = peer, process, not disposable, seconds
                    threads[peer] = self._threads.spawn(self._restore, *job)
            if waiting:
                raise RestoreFailed(f"Process {min(waiting)}, which used the GPU, is gone.")
            self._threads.wait_for(lambda: len(seconds) == len(threads))
        except BaseException:
            self._client.process.kill()  # or a process would wait for memory that never comes
            raise
        finally:
            for thread in threads.values():
                thread.join()
        with phases("gpu.wait_fill"):
            self.wait()
        for peer in threads:
            peer.call(steps.resume)
        for name in ("driver", "map"):
            phases.add(f"gpu.{name}", max(one[name] for one in seconds))
        self._attached = True

    def wait(self) -> None:
        """Wait until the memory is filled and checked."""
        self._threads.wait_for(lambda: self._client.checked)

    def close(self) -> None:
        """End the job. After a failure, wait until its memory is free for a cold start."""
        if not self._closed:
            self._closed = True
            ready_loader.give_back(self._env, self._client, self._attached)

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
        feed.send_blobs(self._client, ordered, source)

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
        ours, theirs = socket.socketpair()
        with theirs, self._devices.restoring(self._pairs):
            with ours:
                self._client.send(Orders.hand_over, process.pid, when_checked, Fds([ours.fileno()]))
            loader = Fds([theirs.fileno()])
            seconds.append(peer.call(steps.restore, self._pairs, expected, loader, timeout=600))


def _needs(device: Device, *, regions: bool) -> Counter[int]:
    needs: Counter[int] = Counter()
    for process in device.processes:
        needs.update(process.driver_memory)
        for region in process.regions:
            needs[region.gpu] += region.stack_size + region.size * regions
    return needs
