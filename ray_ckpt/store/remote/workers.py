"""Starts the processes that download and decode the chunks of a large snapshot.

The threads of one Python process download about 2 GB/s, because each must take the GIL several
times for a chunk, and they slow the rest of the restore as well. worker.py is the processes' code.
"""

import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ray_ckpt.node import limits
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.remote.requests import Range

_SMALLEST_SNAPSHOT = 1 << 30  # A smaller download is over before the processes are of much use.
_CORES_PER_PROCESS = 2
_MOST_PROCESSES = 8
_IDLE_SECONDS = 5.0


class Workers:
    """The processes start with the first request, and end once they have been idle for a while.

    Each of the store's streams has a channel to one thread of one process.
    """

    def __init__(self, catalog: Catalog, count: int, stall_seconds: float) -> None:
        self._files = catalog.files
        self._settings = catalog.sealing_key, stall_seconds / 4
        self._count = count
        self._mutex = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._free: deque[Channel] = deque()
        self._running_requests = 0
        self._idle_timer: threading.Timer | None = None
        self._is_closed = False

    @classmethod
    def if_worthwhile(cls, catalog: Catalog, size: int, stall_seconds: float) -> "Workers | None":
        if size < _SMALLEST_SNAPSHOT:
            return None
        count = min(limits.cores() // _CORES_PER_PROCESS, _MOST_PROCESSES)
        return cls(catalog, count, stall_seconds) if count > 1 else None

    def copy(self, request: list[Range], fd: int, on_written: Callable[[int], None]) -> bool:
        """Have a worker carry out the request. Returns False if none could, whatever the cause."""
        rows = [(one.target, *one.chunk) for one in request if one.chunk]
        if not (rows and (url := self._files.url(request[0].path))):
            return False
        has_succeeded: bool | None = None
        channel = self._begin_request()
        try:
            if channel is None:
                return False
            channel.send((url, request[0].offset, rows), [fd])
            while has_succeeded is None:
                (written, has_succeeded), _ = channel.receive()
                if written:
                    on_written(written)
            return has_succeeded
        except (EOFError, OSError):  # The worker has died.
            return False
        finally:
            if channel and has_succeeded is None:
                # Another request on this channel would take this one's answer for its own.
                channel.close()
                channel = None
            self._end_request(channel)

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            self._stop()

    def _begin_request(self) -> Channel | None:
        with self._mutex:
            self._running_requests += 1
            if self._idle_timer:
                self._idle_timer.cancel()
            if not (self._processes or self._is_closed):
                try:
                    self._start()
                except OSError:  # For example, the limit on processes or on open files is reached.
                    self._is_closed = True
                    self._stop()
            return self._free.popleft() if self._free else None

    def _end_request(self, channel: Channel | None) -> None:
        with self._mutex:
            self._running_requests -= 1
            if channel:
                self._free.append(channel)
            if self._is_closed:
                self._stop()
            elif not self._running_requests:
                self._idle_timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
                self._idle_timer.daemon = True
                self._idle_timer.start()

    def _start(self) -> None:
        command = _command()
        for index in range(self._count):
            theirs: list[socket.socket] = []
            try:
                for turn in range(-(-self._files.streams // self._count)):
                    our_end, their_end = socket.socketpair()
                    theirs.append(their_end)
                    channel = Channel(our_end)
                    # In this order, requests that follow each other go to different processes.
                    self._free.insert(turn * (index + 1), channel)
                    channel.send(self._settings)
                fds = [end.fileno() for end in theirs]
                process = subprocess.Popen(
                    [*command, *map(str, fds)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=fds,
                    start_new_session=True,  # so that Ctrl-C reaches only the owner
                )
                self._processes.append(process)
            finally:
                for end in theirs:
                    end.close()

    def _stop_if_idle(self) -> None:
        with self._mutex:
            if not self._running_requests:
                self._stop()

    def _stop(self) -> None:
        """The caller holds the mutex. A channel that is in use is closed by its request."""
        if self._idle_timer:
            self._idle_timer.cancel()
        for process in self._processes:
            process.kill()
        while self._processes:
            with suppress(subprocess.TimeoutExpired):  # It may be stuck on a broken disk.
                self._processes.pop().wait(1)
        while self._free:
            self._free.pop().close()


def _command() -> list[str]:
    """A worker finds packages where the owner does, but the standard library and ray_ckpt first.

    Otherwise a file such as `email.py` in the owner's working folder would run in each worker.
    """
    package_parent = os.path.abspath(f"{__file__}/../../../..")
    folders = [package_parent, *map(str, sys.path)]
    code = f"import sys; sys.path += {folders!a}; from {__package__}.worker import main; main()"
    return [sys.executable, "-I", "-S", "-B", "-c", code]
