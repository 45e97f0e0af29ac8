"""A running engine, and the snapshot that it came from."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.info import CheckpointInfo, Origin
from ray_ckpt.lifecycle.start import Start, errors_worded_for, log

if TYPE_CHECKING:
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
        self.tree = tree
        self.snapshot = snapshot
        self.info = CheckpointInfo(origin="cold")
        self.front_end = start.options.front_end
        self.shares_gpu_memory = start.workload.shares_gpu_memory
        self._start = start
        self._name = start.workload.name
        self._upload = upload
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=self._report, daemon=True)
        self._reporter.start()

    def activate(self, origin: Origin) -> Replica:
        """Begin to serve, and log how it started. After an error the replica is closed."""
        start = self._start
        snapshot = self.snapshot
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

    @property
    def identity(self) -> dict[str, str]:
        return self._start.identity

    def prefetch_request(self) -> Request | None:
        """A request for other nodes to download its snapshot, or None if they need not."""
        start = self._start
        snapshot = self.snapshot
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
            with errors_worded_for(self.front_end):
                self._upload.wait()

    def _report(self) -> None:
        """Log a failed upload, and then keep telling the store that the snapshot is in use."""
        try:
            self.wait_published()
        except CheckpointError as error:
            log.warning("The snapshot of %s did not reach the store: %s", self._name, error)
            return
        if not self.snapshot:
            return
        repository = self._start.repository
        manifest = self.snapshot.manifest
        # Wait a moment, since importing a remote store's client would slow the first request.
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
        snapshot, self.snapshot = self.snapshot, None
        if snapshot:
            snapshot.close()
