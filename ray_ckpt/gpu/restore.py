"""Brings a parked engine back onto the GPU. This is the owner's side of the loader process."""

import os
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from ray_ckpt import errors, helper
from ray_ckpt.channel import Channel
from ray_ckpt.errors import Damaged, RestoreFailed
from ray_ckpt.gpu.host import Host
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.snapshot.blobs import BlobSource
from ray_ckpt.snapshot.device import Device, Process, Region
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.snapshot.peer import Peer
from ray_ckpt.timing import Phases

INSIDE = "ray_ckpt.gpu.inside"

# Each hardware queue adds to the time that a context takes to make, and copies need few.
_LEAN_CONTEXT = {"CUDA_DEVICE_MAX_CONNECTIONS": "2", "CUDA_MODULE_LOADING": "LAZY"}
_STALL_SECONDS = 300
# Blobs that the loader may hold unread. One without a name lives in RAM for as long.
_AHEAD, _AHEAD_NAMELESS = 64, 6
_SOON_OVER = 24 << 30  # crosses the link in about the time that the driver needs


class Loader:
    """Start it as early as possible: its CUDA context is the first thing that a restore needs.

    `tuning` overrides the settings of the transfer engine's Ring.
    """

    def __init__(self, env: Mapping[str, str], tuning: Mapping[str, int] | None = None) -> None:
        self._env, self._size = env, 0
        ours, theirs = socket.socketpair()
        self._channel, self._sending = Channel(ours), threading.Lock()
        self._channel.send(dict(tuning or {}))
        with theirs:
            self._process = subprocess.Popen(
                [*helper.command("ray_ckpt.gpu.loader"), str(theirs.fileno()), str(os.getpid())],
                env={**env, "LD_PRELOAD": "", **_LEAN_CONTEXT},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._changed = threading.Condition()
        self._error: Exception | None = None
        self._unread: set[str] = set()
        self._room: int | None = None  # how many times over it would all fit
        self._created = self._done = self._fetching = self._attached = self._closed = False
        self._listener: threading.Thread | None = None

    def load(
        self, device: Device, blobs: Sequence[Blob], source: BlobSource, phases: Phases
    ) -> None:
        """Begin to create and fill the memory. Errors come from `attach`."""
        self._device, self._size = device, sum(blob.size for blob in blobs)
        self._listener = self._spawn(self._listen, phases)
        self._spawn(self._feed, {blob.name: blob for blob in blobs}, source)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Leave the cores to the block, if the transfer can catch up while the driver restores."""
        self._send(("pause", self._size <= _SOON_OVER))
        try:
            yield
        finally:
            self._send(("pause", False))

    def attach(self, peers: Sequence[Peer], phases: Phases, disposable: bool = False) -> None:
        """Give each process its GPU state and its memory, filled and checked.

        After NoRoom the processes are still parked, and another Loader may try. Processes that
        are `disposable`, such as a snapshot's copy, take a small risk of losing that for speed.
        """
        by_pid = {peer.pid: peer for peer in peers}
        if missing := [p.pid for p in self._device.processes if p.pid not in by_pid]:
            raise RestoreFailed(f"Process {missing[0]}, which used the GPU, is gone.")
        with phases("gpu.wait_memory"):
            # The driver cannot be asked twice, so it must be sure to have room. With plenty, even
            # for a neighbour that starts now, it need not wait to see what the loader leaves.
            self._wait(lambda: self._room is not None)
            if (self._room or 0) < (1 if disposable else 2):
                self._wait(lambda: self._created)
                self._host.require(_needs(self._device, regions=False), "the engine's context")
        seconds: list[dict[str, float]] = []
        threads = [
            self._spawn(self._restore, by_pid[process.pid], process, seconds)
            for process in self._device.processes
        ]
        try:
            self._wait(lambda: len(seconds) == len(threads))
        except BaseException:
            self._process.kill()  # or a process would wait for memory that never comes
            raise
        finally:
            for thread in threads:
                thread.join()
        with phases("gpu.wait_fill"):
            self.wait()
        for process in self._device.processes:
            by_pid[process.pid].call(f"{INSIDE}:release")
        for name in ("driver", "map"):
            phases.add(f"gpu.{name}", max(one[name] for one in seconds))
        self._attached = True

    def wait(self) -> None:
        """Until the memory is filled and checked."""
        self._wait(lambda: self._done)

    def close(self) -> None:
        """End the loader. After a failure, wait until its memory is free for a cold start."""
        if self._closed:
            return
        self._closed = True
        self._fail(RestoreFailed("The loader was closed."))
        self._process.kill()
        if self._attached:
            threading.Thread(target=self._reap, daemon=True).start()
        else:
            self._reap()

    def _reap(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        if self._listener:
            self._listener.join()
        with self._sending:
            self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # a wedged driver must not wedge us too
            self._process.wait(30)

    def _feed(self, blobs: dict[str, Blob], source: BlobSource) -> None:
        device = self._device
        self._host = Host(self._env)
        self._pairs = self._host.pairs(device.visible, device.hidden)
        needs = _needs(device, regions=True)
        self._host.require(needs, "the snapshot")
        free = self._host.free()
        regions = [region for process in device.processes for region in process.regions]
        if lost := {name for region in regions for name in region.blobs} - set(blobs):
            raise Damaged(f"The manifest does not list {min(lost)}.")
        plan = {
            p.pid: [self._plan(region, blobs) for region in p.regions] for p in device.processes
        }
        self._send(("plan", plan, device.kernel))
        with self._changed:
            self._room = min(
                (free[gpu] // (n + CONTEXT_SIZE) for gpu, n in needs.items()), default=0
            )
            self._fetching = True
            self._changed.notify_all()
        wanted = [blobs[name] for region in regions for name in region.blobs]
        with closing(source.fetch(wanted)) as arrivals:
            for blob, fd in arrivals:
                try:
                    ahead = _AHEAD if os.fstat(fd).st_nlink else _AHEAD_NAMELESS
                    self._unread.add(blob.name)
                    self._send(("blob", blob.name), fd)
                finally:
                    os.close(fd)
                self._wait(lambda ahead=ahead: len(self._unread) < ahead)  # type: ignore[misc]
        self._fetching = False

    def _plan(self, region: Region, blobs: dict[str, Blob]) -> dict[str, object]:
        return {
            "uuid": self._host.uuids[region.gpu],
            "sizes": [size for _, size in region.allocations],
            "stored": region.stored,
            "sums": {name: blobs[name].checksums for name in region.blobs},
        }

    def _listen(self, phases: Phases) -> None:
        # It goes on after "done", since handing the memory over can still fail.
        while True:
            try:
                (event, detail), _ = self._channel.receive(_STALL_SECONDS)
            except TimeoutError:
                if self._done or (self._fetching and not self._unread):
                    continue  # the source has its own time limit
                raise RestoreFailed("The GPU loader makes no progress. Check nvidia-smi.") from None
            except (EOFError, OSError):
                raise RestoreFailed(
                    "The GPU loader ended early. Look for a lack of RAM in the kernel's log."
                ) from None
            if event == "error":
                raise getattr(errors, detail[0])(detail[1])
            with self._changed:
                if event == "read":
                    self._unread.discard(detail)
                elif event == "created":
                    self._created = True
                else:
                    self._done = True
                    for name, seconds in detail.items():
                        phases.add(f"gpu.{name}", seconds)
                self._changed.notify_all()

    def _restore(self, peer: Peer, process: Process, seconds: list[dict[str, float]]) -> None:
        expected = [self._host.uuids[gpu] for gpu in process.gpus]
        ours, theirs = socket.socketpair()
        with theirs:
            with ours:
                self._send(("serve", process.pid), ours.fileno())
            target, fds = f"{INSIDE}:restore", [theirs.fileno()]
            taken = peer.call(target, self._pairs, expected, fds=fds, timeout=600)
        with self._changed:
            seconds.append(taken)
            self._changed.notify_all()

    def _send(self, message: object, *fds: int) -> None:
        with self._sending, suppress(OSError):  # the listener reports a loader that is gone
            self._channel.send(message, fds)

    def _spawn(self, work: Callable[..., None], *args: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*args)
            except Exception as error:
                self._fail(error)

        thread = threading.Thread(target=guarded, name="ray-ckpt-gpu", daemon=True)
        thread.start()
        return thread

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or condition())
            if self._error:
                raise self._error


def _needs(device: Device, *, regions: bool) -> Counter[int]:
    needs: Counter[int] = Counter()
    for process in device.processes:
        needs.update(process.driver_memory)
        for region in process.regions if regions else ():
            needs[region.gpu] += region.size
    return needs
