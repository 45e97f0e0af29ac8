"""Starts the loader process, sends it orders, and keeps track of its reports."""

from __future__ import annotations

import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu import owned_process
from ray_ckpt.gpu.loader.protocol import Reports
from ray_ckpt.rpc import calls, failures
from ray_ckpt.rpc.peer import Args
from ray_ckpt.threads import Group
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.gpu.loader.main import LoaderProcess as LoaderProcess
else:
    LoaderProcess = calls.Unimported("ray_ckpt.gpu.loader.main").LoaderProcess

# A context with fewer hardware queues is quicker to make, and the loader's copies need only two.
_LEAN_CONTEXT = {"CUDA_DEVICE_MAX_CONNECTIONS": "2", "CUDA_MODULE_LOADING": "LAZY"}
_STALL_SECONDS = 300


class LoaderClient(Reports):
    """Wait for a report with `threads.wait_for`, which also raises the loader's errors."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.process, self._channel = owned_process.start(
            LoaderProcess.__module__, {**env, **_LEAN_CONTEXT}
        )
        self._sending = threading.Lock()
        self.threads = Group("ray-ckpt-gpu")
        self.unread: set[str] = set()  # blobs that were sent to the loader and not yet read
        self.allocated = self.checked = self.fetching = self.has_context = False
        self._listener: threading.Thread | None = None

    def listen(self, phases: Phases) -> None:
        """Begin a job."""
        self._began = time.monotonic()
        self._phases = phases
        self.allocated = self.checked = False
        self._listener = self._listener or self.threads.spawn(self._listen)

    def wait_for_job(self) -> None:
        """Listen for errors while there is no job."""
        self.checked = True
        self._listener = self.threads.spawn(self._listen)

    def make_context(self, delay: float = 0, gpus: Sequence[str] = ()) -> None:
        self.has_context = True
        self.send(LoaderProcess.make_context, delay, list(gpus))

    def send(self, order: Callable[[LoaderProcess, *Args], None], *args: *Args) -> None:
        with self._sending, suppress(OSError):  # the listener reports a loader that is gone
            calls.send_call(self._channel, order, args)

    def close(self) -> None:
        """Returns when the process has ended, and its memory is free."""
        self._kill()
        self._reap()

    def close_in_background(self) -> None:
        self._kill()
        threading.Thread(target=self._reap, daemon=True).start()

    def _kill(self) -> None:
        self.threads.fail(RestoreFailed("The loader was closed."))
        self.process.kill()

    def _reap(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        if self._listener:
            self._listener.join()
        with self._sending:
            self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # it may hang in the driver
            self.process.wait(30)

    def on_allocated(self) -> None:
        self.allocated = True

    def on_read(self, blob: str) -> None:
        self.unread.discard(blob)

    def on_checked(self, seconds: dict[str, float]) -> None:
        for name, value in seconds.items():
            self._phases.add(f"gpu.{name}", value)
        self.checked = True

    def on_error(self, failure: failures.Failure) -> None:
        raise failures.decode(failure)

    def _listen(self) -> None:
        # Keep listening after the memory is checked, since handing it over can still fail.
        while True:
            try:
                calls.run_next(self._channel, self, _STALL_SECONDS)
            except TimeoutError:
                if self.checked or (self.fetching and not self.unread):
                    continue  # it is idle, or waits for the store, which has its own time limit
                if time.monotonic() - self._began < _STALL_SECONDS:
                    continue  # the job began only recently, and the loader was idle before
                raise RestoreFailed(
                    "The GPU loader makes no progress.", fix="Check nvidia-smi."
                ) from None
            except (EOFError, OSError):
                raise RestoreFailed(
                    "The GPU loader ended early.", fix="Look for a lack of RAM in the kernel's log."
                ) from None
            with self.threads.changed:
                self.threads.changed.notify_all()
