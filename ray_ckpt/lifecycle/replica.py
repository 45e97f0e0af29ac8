"""A running engine, and the snapshot that it came from."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.info import CheckpointInfo, Origin
from ray_ckpt.lifecycle.start import Start, log
from ray_ckpt.lifecycle.state import State
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.gpu.suspend import Suspended
    from ray_ckpt.gpu.unchanged import SnapshotChunks
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.store.prefetch import Request
    from ray_ckpt.store.repository import Snapshot, Upload

_MARK_SECONDS = 300
_MARK_TIMEOUT = 5


class Replica:
    def __init__(
        self,
        start: Start,
        tree: Tree,
        snapshot: Snapshot | None = None,
        upload: Upload | None = None,
    ) -> None:
        self.tree, self.info = tree, CheckpointInfo(origin="cold")
        self._start = start
        self._name, self._snapshot, self._upload = start.workload.name, snapshot, upload
        self._suspended: Suspended | None = None
        self._chunks: SnapshotChunks | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=self._report, daemon=True)
        self._reporter.start()

    def activate(self, origin: Origin) -> Replica:
        """Begin to serve, and log how it started. After an error the replica is closed."""
        start, snapshot = self._start, self._snapshot
        try:
            with start.phases("activate"):
                start.workload.activate(self.tree, start.info(origin, snapshot))
        except BaseException:
            self.close()
            raise
        self.info = start.info(origin, snapshot)
        unwanted = origin == "cold" and start.mode != "off"
        log.log(logging.WARNING if unwanted else logging.INFO, "%s", self.info.describe(self._name))
        return self

    def suspend(self, phases: Phases, keep_context: bool) -> None:
        """Give the GPU back. The caller has drained every call.

        A replica that was suspended with `keep_context` can be suspended again without it.
        """
        from ray_ckpt.gpu.suspend import Suspended

        with self._lock:
            if not self._suspended:
                peers, env = self.tree.gpu_peers(), self.tree.launch.env
                chunks = self._snapshot_chunks()
                self._suspended = Suspended(
                    peers, env, phases, ram_headroom(), keep_context, chunks
                )
                if chunks and self._snapshot and self._snapshot.destination() != "ram":
                    threading.Thread(target=chunks.read_ahead, daemon=True).start()
            elif not keep_context:
                self._suspended.release_context(phases)

    def _snapshot_chunks(self) -> SnapshotChunks | None:
        """The snapshot's GPU memory, if it has fingerprints and is on this node."""
        from ray_ckpt.gpu.unchanged import SnapshotChunks

        snapshot = self._snapshot
        if snapshot and not self._chunks and (device := State.of(snapshot.manifest).device):
            regions = (region for process in device.processes for region in process.regions)
            with suppress(CheckpointError, OSError):  # then all of the memory is copied
                if any(region.fingerprints for region in regions) and snapshot.destination():
                    self._chunks = SnapshotChunks(device, snapshot.manifest.blobs, snapshot)
        return self._chunks

    def resume(self, phases: Phases) -> None:
        """Take the GPU again. After NoRoom nothing is lost, and it can be tried again."""
        with self._lock:
            if self._suspended:
                self._suspended.resume(phases)
                self._drop_suspended()

    def _drop_suspended(self) -> None:
        suspended, self._suspended = self._suspended, None
        if suspended:
            suspended.close()

    @property
    def identity(self) -> dict[str, str]:
        return self._start.identity

    def prefetch_request(self) -> Request | None:
        """For other nodes, if it has a snapshot that they would have to download."""
        start, snapshot = self._start, self._snapshot
        if not snapshot or start.repository.location.is_local or start.options.publishing:
            return None
        from ray_ckpt.store.prefetch import Request

        return Request(
            store=start.repository.location.url,
            storage_options=start.options.storage_options,
            key=snapshot.manifest.key,
            id=snapshot.manifest.id,
        )

    def wait_published(self) -> None:
        if self._upload:
            self._upload.wait()

    def _report(self) -> None:
        """Log a failed upload, and then keep telling the store that the snapshot is in use."""
        try:
            self.wait_published()
        except CheckpointError as error:
            log.warning("The snapshot of %s did not reach the store: %s", self._name, error)
            return
        if not self._snapshot:
            return
        repository, manifest = self._start.repository, self._snapshot.manifest
        # Importing a remote store's client would slow the first request.
        self._closed.wait(0 if repository.location.is_local else 1)
        while True:
            repository.mark_used(manifest, _MARK_TIMEOUT)
            if self._closed.wait(_MARK_SECONDS):
                return

    def close(self, grace: float = 0) -> None:
        """End the engine after `grace` seconds at most, and wait for the upload."""
        try:
            self.tree.wait(grace)
        finally:
            self.tree.close()
        self._closed.set()
        self._reporter.join()
        with self._lock:
            self._drop_suspended()
            if self._chunks:
                self._chunks.close()
            snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.close()
