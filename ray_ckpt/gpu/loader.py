"""The loader process: creates physical GPU memory, fills and checks it, and hands it over.

It works while CRIU and the driver restore the engine. The memory outlives it.
The owner sends "plan", a "blob" for each file and a "serve" for each process, and may "pause" the
transfer. The loader answers "created", a "read" for each blob and "done", or "error".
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
from typing import Any

from ray_ckpt.channel import Channel, close_all
from ray_ckpt.errors import CheckpointError, RestoreFailed
from ray_ckpt.gpu import driver, limits
from ray_ckpt.gpu.filling import Filling
from ray_ckpt.gpu.transfer import Ring

_BATCH = 32  # descriptors in one message
_FILES = 8192


class _Loader:
    def __init__(self, owner: Channel, tuning: dict[str, Any]) -> None:
        self._owner, self._tuning, self._sending = owner, tuning, threading.Lock()
        self._gpus: dict[str, tuple[driver.Context, Ring]] = {}
        self._fillings: dict[int, list[Filling]] = {}  # by process
        self._by_blob: dict[str, Filling] = {}
        self._seconds: dict[str, float] = {}
        self._files = limits.allow_files(_FILES)
        self._orders: queue.SimpleQueue[tuple[Any, list[int]]] = queue.SimpleQueue()
        self._going = threading.Event()
        self._going.set()

    def listen(self) -> None:
        """From the first moment, or the owner would wait with us for the context."""
        with suppress(EOFError, ConnectionError):
            while True:
                order, fds = self._owner.receive()
                if order[0] != "pause":
                    self._orders.put((order, fds))
                elif order[1]:
                    self._going.clear()
                else:
                    self._going.set()

    def run(self) -> None:
        with driver.needing_memory("Cannot make a CUDA context to load the snapshot"):
            with self._timed("init"):
                self._uuids = driver.uuids()
            if len(self._uuids) == 1:  # with several, the plan says which are needed
                self._open(self._uuids[0], 1)
            (_, processes, kernel), _ = self._orders.get()
            self._plan(processes)
        self.spawn(self._fill, kernel)
        while True:
            (verb, subject), fds = self._orders.get()
            if verb == "blob":
                self._by_blob[subject].read(subject, fds[0], self._going, self._report_read)
            else:
                self.spawn(self._serve, self._fillings[subject], fds[0])

    def spawn(self, work: Callable[..., None], *args: object) -> None:
        def guarded() -> None:
            try:
                work(*args)
            except Exception as error:
                self._fail(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _open(self, uuid: str, gpus: int) -> tuple[driver.Context, Ring]:
        if uuid not in self._uuids:
            raise RestoreFailed(
                f"CUDA does not offer {uuid}. On a host with several GPU models, "
                "set CUDA_DEVICE_ORDER=PCI_BUS_ID."
            )
        if uuid not in self._gpus:
            with self._timed("context"):
                ring = Ring(self._uuids.index(uuid), self._fail, gpus, **self._tuning)
                context = driver.Context(self._uuids.index(uuid))
            with self._timed("ring"):
                ring.start(context)
            self._gpus[uuid] = context, ring
        return self._gpus[uuid]

    def _plan(self, processes: dict[int, list[dict[str, Any]]]) -> None:
        gpus = {region["uuid"] for regions in processes.values() for region in regions}
        for pid, regions in processes.items():
            self._fillings[pid] = [Filling(r, *self._open(r["uuid"], len(gpus))) for r in regions]
            self._by_blob |= {name: one for one in self._fillings[pid] for name in one.blobs}

    def _fill(self, kernel: bytes) -> None:
        fillings = [filling for some in self._fillings.values() for filling in some]
        with self._timed("fill"):
            with driver.needing_memory("Cannot allocate the snapshot's GPU memory"):
                with self._timed("create"):
                    for filling in fillings:
                        filling.create()
                with self._timed("clear"):
                    for filling in fillings:
                        filling.prepare(kernel)
            self._send("created")
            for filling in fillings:  # most is checked while the rest is on the link
                filling.wait_until_read(0.9)
                filling.check_blobs()
            for filling in fillings:
                filling.wait_until_read()
        with self._timed("check"):  # it first waits for the last copies
            for filling in fillings:
                filling.check_blobs()
        self._send("done", self._seconds)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - began

    def _serve(self, fillings: list[Filling], fd: int) -> None:
        """Export ahead of the process, as far as the limit on descriptors in flight allows."""
        window, unanswered = max(self._files // (4 * _BATCH * len(self._fillings)), 1), 0
        # If the process goes away, its owner hears of it there.
        with (
            closing(Channel(socket.socket(fileno=fd))) as peer,
            suppress(EOFError, ConnectionError),
        ):
            for filling in fillings:
                filling.context.use()
                for handles in filling.handles(_BATCH):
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

    def _report_read(self, name: str) -> None:
        self._send("read", name)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, CheckpointError):
            error = RestoreFailed(f"Cannot load the snapshot's GPU memory: {error}.")
        self._send("error", (type(error).__name__, str(error)))

    def _send(self, event: str, detail: object = None) -> None:
        with self._sending, suppress(OSError):
            self._owner.send((event, detail))


def main() -> None:
    sys.setswitchinterval(0.0005)  # a job that waits for Python's lock leaves the link idle
    owner = Channel(socket.socket(fileno=int(sys.argv[1])))
    watch = select.poll()
    watch.register(owner.socket, select.POLLRDHUP)
    with suppress(OSError):  # the owner's forked children may keep its end of the socket open
        watch.register(os.pidfd_open(int(sys.argv[2])), select.POLLIN)
    with suppress(EOFError, ConnectionError):
        tuning, _ = owner.receive()
        loader = _Loader(owner, tuning)
        loader.spawn(loader.run)
        loader.spawn(loader.listen)
        watch.poll()
    os._exit(0)  # the kernel driver frees faster than we could
