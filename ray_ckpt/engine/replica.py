"""A running engine, and the snapshot that it came from."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ray_ckpt.engine.info import CheckpointInfo
from ray_ckpt.engine.start import Start, log
from ray_ckpt.errors import CheckpointError
from ray_ckpt.store.room import ram_headroom
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.engine.tree import Tree
    from ray_ckpt.gpu.suspend import Suspended
    from ray_ckpt.store.repository import Snapshot, Upload


class Replica:
    def __init__(
        self,
        start: Start,
        tree: Tree,
        snapshot: Snapshot | None = None,
        upload: Upload | None = None,
    ) -> None:
        self.tree, self.info = tree, CheckpointInfo(origin="cold")
        self._name, self._snapshot, self._upload = start.workload.name, snapshot, upload
        self._suspended: Suspended | None = None
        self._lock = threading.Lock()
        self._reporter = threading.Thread(target=self._report_upload, daemon=True)
        self._reporter.start()

    def snapshot_facts(self) -> dict[str, str | int]:
        snapshot = self._snapshot
        return {"tier": snapshot.tier, "size": snapshot.manifest.size} if snapshot else {}

    def suspend(self) -> dict[str, float]:
        """Give the GPU back. The caller has drained every call. Returns seconds by phase."""
        from ray_ckpt.gpu.suspend import suspend

        phases = Phases()
        with self._lock:
            if not self._suspended:
                self._suspended = suspend(
                    self.tree.peers(), self.tree.launch.env, phases, headroom=ram_headroom()
                )
        return phases.report()

    def resume(self) -> dict[str, float]:
        """Take the GPU again. After NoRoom nothing is lost, and it can be tried again."""
        phases = Phases()
        with self._lock:
            if self._suspended:
                self._suspended.resume(phases)
                self._drop_suspended()
        return phases.report()

    def _drop_suspended(self) -> None:
        suspended, self._suspended = self._suspended, None
        if suspended:
            suspended.close()

    def wait_published(self) -> None:
        if self._upload:
            self._upload.wait()

    def _report_upload(self) -> None:
        try:
            self.wait_published()
        except CheckpointError as error:
            log.warning("The snapshot of %s did not reach the store: %s", self._name, error)

    def close(self, grace: float = 0) -> None:
        """End the engine after `grace` seconds at most, and wait for the upload."""
        try:
            self.tree.wait(grace)
        finally:
            self.tree.close()
        self._reporter.join()
        with self._lock:
            self._drop_suspended()
            snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.close()
