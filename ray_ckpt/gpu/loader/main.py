"""The loader process: creates physical GPU memory, fills and checks it, and hands it over.

It works while CRIU and the driver restore the engine. The engine keeps the memory after it exits.
"""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from ray_ckpt.errors import CheckpointError, RestoreFailed
from ray_ckpt.gpu import driver, owned_process, stack
from ray_ckpt.gpu.loader.protocol import RegionPlan, Reports
from ray_ckpt.gpu.loader.region import RegionLoad
from ray_ckpt.gpu.loader.ring import Ring, Sources
from ray_ckpt.gpu.together import together
from ray_ckpt.node import limits
from ray_ckpt.rpc import calls, failures
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel, close_all
from ray_ckpt.rpc.peer import Args
from ray_ckpt.threads import Group

_BATCH = 32  # descriptors in one message
_FILES = 8192
_NO_CONTEXT = "Cannot make a CUDA context to load the snapshot"


class LoaderProcess:
    """The owner calls `make_context`, `plan`, `load`, `hand_over`, `finish` and `pause`."""

    def __init__(self, owner: Channel) -> None:
        self._owner = owner
        self._sending = threading.Lock()
        self.threads = Group("loader", on_error=self._fail)
        self._gpus: dict[str, tuple[driver.Context, Ring]] = {}
        self._regions: dict[int, list[RegionLoad]] = {}  # by process
        self._by_blob: dict[str, RegionLoad] = {}
        self._seconds: dict[str, float] = {}
        self._files = limits.allow_files(_FILES)
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unpaused = threading.Event()
        self._checked = threading.Event()
        self._unpaused.set()

    def listen(self) -> None:
        """Orders are queued while the context is made, so that the owner never blocks on them."""
        with suppress(EOFError, ConnectionError):
            while True:
                calls.run_next(self._owner, self)

    def run(self) -> None:
        with driver.needing_memory(_NO_CONTEXT), self._timed("init"):
            self._uuids = driver.uuids()
        while True:
            self._jobs.get()()

    def make_context(self, delay: float, gpus: list[str]) -> None:
        """Make CUDA contexts before the plan comes, after `delay` seconds without an order.

        `gpus` has the UUIDs of the GPUs that the plan will need, if they are known.
        """
        self._jobs.put(lambda: self._make_context(delay, gpus))

    def plan(self, processes: dict[int, list[RegionPlan]], kernels: dict[str, bytes]) -> None:
        """Allocate these regions, which are listed by PID. It precedes `load` and `hand_over`."""
        self._jobs.put(lambda: self._plan(processes, kernels))

    def load(self, blob: str, ranges: list[tuple[int, int, int]], files: Fds) -> None:
        """Copy a blob to the GPU. Each range is an index into `files`, an offset and a size."""
        fds = list(map(os.dup, files))
        on_read = partial(self._send, Reports.on_read, blob)
        self._jobs.put(
            lambda: self._by_blob[blob].read(blob, Sources(fds, ranges), self._unpaused, on_read)
        )

    def hand_over(self, pid: int, when_checked: bool, connection: Fds) -> None:
        """Send a process its memory through this socket, as it is allocated or once checked."""
        fd = os.dup(connection[0])
        self._jobs.put(
            lambda: self.threads.spawn(self._export, self._regions[pid], when_checked, fd)
        )

    def finish(self) -> None:
        """Release the loader's handles to a finished job's memory. Another plan may follow."""
        self._jobs.put(self._free)

    def pause(self, paused: bool) -> None:
        if paused:
            self._unpaused.clear()
        else:
            self._unpaused.set()

    def _make_context(self, delay: float, gpus: list[str]) -> None:
        if not gpus and len(self._uuids) != 1:  # with several, the plan says which are needed
            return
        try:
            job = self._jobs.get(timeout=delay)
        except queue.Empty:
            self._open(gpus := gpus or self._uuids)
            for uuid in gpus if delay else []:
                self._gpus[uuid][0].use()
                stack.set_limit(0)  # a ready loader may be idle for long, so let it use less memory
        else:
            job()

    def _open(self, gpus: Collection[str]) -> None:
        """Give each of these GPUs a context and a ring, unless it has them."""
        if unknown := set(gpus) - set(self._uuids):
            raise RestoreFailed(
                f"CUDA does not offer {min(unknown)}.",
                fix="On a host with several GPU models, set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
            )

        def make(uuid: str) -> None:
            ring = Ring(self._uuids.index(uuid), self.threads, len(gpus))
            self._gpus[uuid] = driver.Context(self._uuids.index(uuid)), ring

        if new := [uuid for uuid in gpus if uuid not in self._gpus]:
            with self._timed("context"), driver.needing_memory(_NO_CONTEXT):
                together(make, new)
            with self._timed("ring"):
                together(lambda gpu: gpu[1].start(gpu[0]), [self._gpus[uuid] for uuid in new])

    def _plan(self, processes: dict[int, list[RegionPlan]], kernels: dict[str, bytes]) -> None:
        self._seconds = {} if self._checked.is_set() else self._seconds
        self._checked.clear()
        self._open({region["uuid"] for regions in processes.values() for region in regions})
        for pid, regions in processes.items():
            self._regions[pid] = [RegionLoad(it, *self._gpus[it["uuid"]]) for it in regions]
            self._by_blob |= {name: one for one in self._regions[pid] for name in one.blobs}
        self.threads.spawn(self._fill, kernels)

    def _fill(self, kernels: dict[str, bytes]) -> None:
        regions = [region for some in self._regions.values() for region in some]
        with self._timed("fill"):
            with driver.needing_memory("Cannot allocate the snapshot's GPU memory"):
                with self._timed("create"):
                    together(lambda region: region.create(kernels), regions)
                with self._timed("clear"):
                    together(lambda region: region.prepare(kernels), regions)
            self._send(Reports.on_allocated)
            together(_check_most, regions)
        with self._timed("check"):  # it first waits for the last copies
            together(RegionLoad.check_blobs, regions)
        self._checked.set()
        self._send(Reports.on_checked, self._seconds)

    def _free(self) -> None:
        for regions in self._regions.values():
            for region in regions:
                region.free()
        self._regions = {}
        self._by_blob = {}

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - began

    def _export(self, regions: list[RegionLoad], when_checked: bool, fd: int) -> None:
        """Send a process its memory as descriptors, as many at once as the file limit allows."""
        window = max(self._files // (4 * _BATCH * len(self._regions)), 1)
        unanswered = 0
        if when_checked and regions:
            self._checked.wait()
        # If the process ends, the owner's call to it reports that.
        with (
            closing(Channel(socket.socket(fileno=fd))) as peer,
            suppress(EOFError, ConnectionError),
        ):
            for region in regions:
                region.context.use()
                for handles in region.handles(_BATCH):
                    if unanswered == window:
                        peer.receive()
                        unanswered -= 1
                    fds = [driver.export(handle) for handle in handles]
                    try:
                        peer.send(None, fds)
                    finally:
                        close_all(fds)
                    unanswered += 1
            for _ in range(unanswered):
                peer.receive()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, CheckpointError):
            error = RestoreFailed(f"Cannot load the snapshot's GPU memory: {error}.")
        self._send(Reports.on_error, failures.encode(error))

    def _send(self, report: Callable[[Reports, *Args], None], *args: *Args) -> None:
        with self._sending, suppress(OSError):
            calls.send_call(self._owner, report, args)


def _check_most(region: RegionLoad) -> None:
    """Check most of a region while the rest is still being copied, and wait for that rest."""
    region.wait_until_read(0.9)
    region.check_blobs()
    region.wait_until_read()


def main() -> None:
    sys.setswitchinterval(0.0005)  # a job that waits for the GIL leaves the link idle
    owner = owned_process.channel_to_owner()
    loader = LoaderProcess(owner)
    loader.threads.spawn(loader.run)
    loader.threads.spawn(loader.listen)
    owned_process.exit_with_owner(owner)
