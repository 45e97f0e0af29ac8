"""Keeps track of the snapshots that fail to restore on this node, and of when to replace them.

The replacement is called a successor. A snapshot that failed is not removed, because it may still
work on other nodes. So a cluster with two kernel versions may end up with two snapshots, and each
node finds the one that works for it.
"""

import time

from ray_ckpt.errors import CheckpointError, EngineDied, RestoreFailed
from ray_ckpt.lifecycle import lookup
from ray_ckpt.lifecycle.outcomes import NotRestored, SnapshotFailed
from ray_ckpt.lifecycle.start import Start, log
from ray_ckpt.node import notes
from ray_ckpt.snapshot.manifest import Manifest

# The whole cluster captures at most one successor in this time, however many restores fail.
INTERVAL_SECONDS = 3600


class FailedSnapshots:
    """What one start has learnt about the snapshots that fail on this node."""

    def __init__(self) -> None:
        self.tried: dict[str, CheckpointError] = {}  # why each failed in this start, by its id
        self._manifests: dict[str, Manifest] = {}  # of those, and of those that failed recently

    def add(self, outcome: SnapshotFailed | NotRestored) -> None:
        self._manifests.update((manifest.id, manifest) for manifest in outcome.avoided)
        if isinstance(outcome, SnapshotFailed):
            self._manifests[outcome.manifest.id] = outcome.manifest
            self.tried[outcome.manifest.id] = outcome.reason

    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(self._manifests))

    def most_telling(self, last: CheckpointError) -> CheckpointError:
        """Choose the reason to report and act on, given why the last attempt restored nothing.

        That is the first snapshot's failure, unless the last attempt met another obstacle, such
        as the store or too little memory. Then it is still open whether a snapshot would work.
        """
        reasons = list(self.tried.values())
        if reasons and (last in reasons or isinstance(last, RestoreFailed)):
            return reasons[0]
        return last

    def need_successor(self, reason: CheckpointError) -> bool:
        return bool(self._manifests) and isinstance(reason, RestoreFailed | EngineDied)

    def why_successor_waits(self, start: Start) -> str | None:
        """Return None, unless one of the failed snapshots is itself a recent successor."""
        created = [manifest.created for manifest in self._manifests.values() if manifest.replaces]
        seconds = INTERVAL_SECONDS - abs(time.time() - max(created, default=0))
        if seconds <= 0 or start.options.publishing:
            return None
        return (
            "It already replaces a snapshot that failed. Another is captured in "
            f"{seconds // 60 + 1:.0f} minutes, or now by a build job."
        )

    def keep_avoiding(self, start: Start) -> None:
        """Call once another snapshot has restored. The failed ones are then avoided for a day."""
        for snapshot_id, reason in self.tried.items():
            why = start.describe(reason)
            log.warning("Restored another snapshot, since %s failed: %s", snapshot_id, why)
            lookup.avoid(start, self._manifests[snapshot_id], reason, notes.DAY)
