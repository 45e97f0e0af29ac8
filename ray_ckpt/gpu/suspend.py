"""Suspends a running engine in place: its GPU memory waits in the owner's RAM."""

import ctypes as C
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

from ray_ckpt.gpu import ready_loader
from ray_ckpt.gpu.capture import checkpoint, save
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.unchanged import SnapshotChunks
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.timing import Phases

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_CLOEXEC, _SET_STRING, _CREATE = 1, 1, 6


class RamFiles:
    """A sink of files without names, which go when they are closed."""

    def __init__(self) -> None:
        self._mount = _huge_mount()

    def create(self, name: str) -> int:
        if self._mount < 0:
            return os.memfd_create(f"ray-ckpt-{name}")
        return os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=self._mount)

    def close(self) -> None:
        if self._mount >= 0:
            os.close(self._mount)
            self._mount = -1


class Suspended:
    """Takes the processes off the GPU, if their memory fits in `headroom` bytes of RAM."""

    def __init__(
        self,
        peers: Sequence[Peer],
        env: Mapping[str, str],
        phases: Phases,
        headroom: int | None = None,
        keep_context: bool = False,
        snapshot: SnapshotChunks | None = None,
    ) -> None:
        self._peers, self._env, self.keep_context = peers, env, keep_context
        self._sink = RamFiles()
        with closing(self._sink), ExitStack() as undo:
            self._files = undo.enter_context(closing(OpenBlobs(self._sink)))
            self._device, self._blobs = save(
                peers,
                self._files,
                env,
                phases,
                headroom=headroom,
                keep_context=keep_context,
                snapshot=snapshot,
            )
            undo.pop_all()
        self._ready_loader = ExitStack()
        self._keep_loader()

    def _keep_loader(self) -> None:
        with self._ready_loader.pop_all():  # the earlier claim ends after the new one has begun
            if self._device:
                self._ready_loader.enter_context(ready_loader.kept(self._env, self.keep_context))

    def release_context(self, phases: Phases) -> None:
        """Go on from a suspension that kept the contexts to one that leaves nothing on the GPU."""
        if self._device and self.keep_context:
            with phases("gpu.checkpoint"):
                checkpoint(self._peers, self._device.processes, Devices(self._env))
        self.keep_context = False
        self._keep_loader()

    def resume(self, phases: Phases) -> None:
        """After NoRoom nothing is lost, and it can be tried again."""
        if self._device is None:
            return
        with closing(Loader(self._env)) as loader:
            loader.load(self._device, self._blobs, self._files, phases)
            loader.attach(self._peers, phases)
            self._device = None
            self._ready_loader.close()
        # Giving gigabytes back to the kernel takes a while, and nobody needs to wait for it.
        files, self._files = self._files, OpenBlobs(self._sink)
        threading.Thread(target=files.close, daemon=True).start()

    def close(self) -> None:
        """Drop the saved memory, for an engine that ends while suspended."""
        self._device = None
        self._ready_loader.close()
        self._files.close()


def _huge_mount() -> int:
    """A tmpfs with huge pages that is mounted nowhere, or -1 without the privilege.

    Writing to it is faster than to a memfd, whose huge pages the kernel must clear first.
    """
    syscall = C.CDLL(None).syscall
    context = syscall(C.c_long(_FSOPEN), b"tmpfs", C.c_long(_CLOEXEC))
    if context < 0:
        return -1
    try:
        steps = (
            (_SET_STRING, b"huge", b"always"),
            (_SET_STRING, b"size", b"0"),
            (_CREATE, None, None),
        )
        if any(syscall(C.c_long(_FSCONFIG), context, *step, C.c_long(0)) for step in steps):
            return -1
        return int(syscall(C.c_long(_FSMOUNT), context, C.c_long(_CLOEXEC), C.c_long(0)))
    finally:
        os.close(context)
