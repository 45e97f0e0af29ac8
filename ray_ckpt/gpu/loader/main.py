"""The loader process: creates physical GPU memory, fills and checks it, and hands it over.

It works while CRIU and the driver restore the engine. The engine keeps the memory after it exits.
"""

import os
import queue
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from ray_ckpt.errors import CheckpointError, RestoreFailed
from ray_ckpt.gpu import driver, stack
from ray_ckpt.gpu.loader.protocol import Orders, RegionPlan, Reports
from ray_ckpt.gpu.loader.region import RegionLoad
from ray_ckpt.gpu.loader.ring import Ring, Sources
from ray_ckpt.node import libc, limits
from ray_ckpt.rpc import calls, failures
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel, close_all
from ray_ckpt.rpc.peer import Args
from ray_ckpt.threads import Group

_BATCH = 32  # descriptors in one message
_FILES = 8192
_NO_CONTEXT = "Cannot make a CUDA context to load the snapshot"


class _Loader(Orders):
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
        self._unpaused, self._checked = threading.Event(), threading.Event()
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

    def make_context(self, delay: float) -> None:
        self._jobs.put(lambda: self._make_context(delay))

    def plan(self, processes: dict[int, list[RegionPlan]], kernels: dict[str, bytes]) -> None:
        self._jobs.put(lambda: self._plan(processes, kernels))

    def load(self, blob: str, ranges: list[tuple[int, int, int]], files: Fds) -> None:
        fds, on_read = list(map(os.dup, files)), lambda: self._send(Reports.on_read, blob)
        self._jobs.put(
            lambda: self._by_blob[blob].read(blob, Sources(fds, ranges), self._unpaused, on_read)
        )

    def hand_over(self, pid: int, when_checked: bool, connection: Fds) -> None:
        fd = os.dup(connection[0])
        self._jobs.put(
            lambda: self.threads.spawn(self._export, self._regions[pid], when_checked, fd)
        )

    def finish(self) -> None:
        self._jobs.put(self._free)

    def pause(self, paused: bool) -> None:
        if paused:
            self._unpaused.clear()
        else:
            self._unpaused.set()

    def _make_context(self, delay: float) -> None:
        if len(self._uuids) != 1:  # with several, the plan says which are needed
            return
        try:
            job = self._jobs.get(timeout=delay)
        except queue.Empty:
            self._open(self._uuids[0], 1)
            if delay:  # a ready loader may be idle for long, so let it use less memory
                stack.set_limit(0)
        else:
            job()

    def _open(self, uuid: str, gpus: int) -> tuple[driver.Context, Ring]:
        if uuid not in self._uuids:
            raise RestoreFailed(
                f"CUDA does not offer {uuid}. On a host with several GPU models, "
                "set CUDA_DEVICE_ORDER=PCI_BUS_ID."
            )
        if uuid not in self._gpus:
            with self._timed("context"), driver.needing_memory(_NO_CONTEXT):
                ring = Ring(self._uuids.index(uuid), self.threads, gpus)
                context = driver.Context(self._uuids.index(uuid))
            with self._timed("ring"):
                ring.start(context)
            self._gpus[uuid] = context, ring
        return self._gpus[uuid]

    def _plan(self, processes: dict[int, list[RegionPlan]], kernels: dict[str, bytes]) -> None:
        self._seconds = {} if self._checked.is_set() else self._seconds
        self._checked.clear()
        gpus = {region["uuid"] for regions in processes.values() for region in regions}
        for pid, regions in processes.items():
            self._regions[pid] = [RegionLoad(r, *self._open(r["uuid"], len(gpus))) for r in regions]
            self._by_blob |= {name: one for one in self._regions[pid] for name in one.blobs}
        self.threads.spawn(self._fill, kernels)

    def _fill(self, kernels: dict[str, bytes]) -> None:
        regions = [region for some in self._regions.values() for region in some]
        with self._timed("fill"):
            with driver.needing_memory("Cannot allocate the snapshot's GPU memory"):
                with self._timed("create"):
                    creating = Group("create")  # so that every GPU's copies begin at once
                    for region in regions:
                        creating.spawn(region.create, kernels)
                    creating.join()
                with self._timed("clear"):
                    for region in regions:
                        region.prepare(kernels)
            self._send(Reports.on_allocated)
            for region in regions:  # check most of it while the rest is still being copied
                region.wait_until_read(0.9)
                region.check_blobs()
            for region in regions:
                region.wait_until_read()
        with self._timed("check"):  # it first waits for the last copies
            for region in regions:
                region.check_blobs()
        self._checked.set()
        self._send(Reports.on_checked, self._seconds)

    def _free(self) -> None:
        for regions in self._regions.values():
            for region in regions:
                region.free()
        self._regions, self._by_blob = {}, {}

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - began

    def _export(self, regions: list[RegionLoad], when_checked: bool, fd: int) -> None:
        """Send a process its memory as descriptors, as many at once as the file limit allows."""
        window, unanswered = max(self._files // (4 * _BATCH * len(self._regions)), 1), 0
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
                        peer.send(self._checked.is_set(), fds)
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


def main() -> None:
    sys.setswitchinterval(0.0005)  # a job that waits for the GIL leaves the link idle
    owner = Channel(socket.socket(fileno=int(sys.argv[1])))
    watch = select.poll()
    watch.register(owner.socket, select.POLLRDHUP)
    with suppress(OSError):  # the owner's forked children may keep its end of the socket open
        watch.register(libc.pidfd_open(int(sys.argv[2])), select.POLLIN)
    loader = _Loader(owner)
    loader.threads.spawn(loader.run)
    loader.threads.spawn(loader.listen)
    watch.poll()
    os._exit(0)  # the kernel driver frees faster than we could
