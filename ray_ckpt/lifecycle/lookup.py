"""Finds a snapshot that may be used, or says why there is none."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from ray_ckpt import settings
from ray_ckpt.errors import Damaged, NoSnapshot, NotCapturable, RestoreFailed, StoreError
from ray_ckpt.inputs.change import Change
from ray_ckpt.inputs.key import identity
from ray_ckpt.lifecycle.start import Start
from ray_ckpt.lifecycle.state import State
from ray_ckpt.node import notes
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store.files import within
from ray_ckpt.store.repository import Snapshot

_NEAREST_AMONG = 50
_DAY = 86400
_MONTH = 30 * _DAY
_MOST_PER_REPLICA = 3  # snapshots in a day, if every pod has a credential or a name of its own
_SMALL = 256 << 20
# In the note of a failure that is this node's own fault. Such a node must capture no successor.
MISREAD = "If it recurs, check this node's RAM, disk and GPU."


def failure_topic(start: Start, manifest: Manifest) -> str:
    """With the GPUs, since a failure on one says nothing about the node's others."""
    return f"restore {manifest.key} {manifest.id} {start.gpus}"


class Outdated(Exception):
    """A deferred check has failed: the inputs have changed, or the snapshot was removed."""


def require_stored(snapshot: Snapshot) -> None:
    """Wait until the store has said whether it still has a cached snapshot."""
    if snapshot.was_removed():
        raise Outdated


class Candidate:
    """A snapshot to restore. Unless it is `checked`, nothing of it may run before `confirm`."""

    def __init__(self, start: Start, snapshot: Snapshot, state: State, checked: bool) -> None:
        self._start, self.snapshot, self.state, self.checked = start, snapshot, state, checked

    def confirm(self) -> None:
        if self.checked:
            return
        # Treat any error as outdated: the retry checks inputs first and reports it.
        with self._start.phases("lookup.inputs"), suppress(Exception):
            self.checked = not _check(self._start, self.snapshot.manifest, self.state)
        if not self.checked:
            raise Outdated


def find(
    start: Start,
    key: str,
    on_candidate: Callable[[State], None] = lambda state: None,
    defer_check: bool = False,
) -> Candidate:
    """The first candidate whose inputs hold. `on_candidate` is called before each check.

    If `defer_check`, a likely candidate is returned unchecked, to be checked while CRIU runs.
    """
    reasons, failed_here = [], None
    of_other_replicas: list[str] = []  # why today's snapshots differ, if only by such values
    if start.options.publishing:
        start.repository.forget_unlisted(key)
    for snapshot in start.repository.candidates(key, defer_removal_check=defer_check):
        try:
            state = State.of(snapshot.manifest)
            on_candidate(state)
            failure = _earlier_failure(start, snapshot.manifest)
            if defer_check and not failure and _can_defer_check(start, snapshot, state):
                return Candidate(start, snapshot, state, checked=False)
            if change := _check(start, snapshot.manifest, state):
                reasons.append(change.text)
                if change.per_replica and time.time() - snapshot.manifest.created < _DAY:
                    of_other_replicas.append(change.text)
            elif failure and snapshot.was_removed():
                pass
            elif failure:
                failed_here = failure
                if MISREAD not in failure:
                    start.failed[snapshot.manifest.id] = snapshot.manifest
            else:
                return Candidate(start, snapshot, state, checked=True)
        except Damaged as error:
            reasons.append(f"a snapshot is damaged: {error}")
            snapshot.discard()
        except BaseException:
            snapshot.close()
            raise
        snapshot.close()
    if failed_here:
        raise RestoreFailed(f"a restore failed on this node a short while ago: {failed_here}")
    may_capture = start.mode == "auto" and not start.options.publishing
    if may_capture and len(of_other_replicas) >= _MOST_PER_REPLICA:
        raise NotCapturable(
            f"{len(of_other_replicas)} snapshots of the last 24 hours differ from this replica "
            f"only in what may be each replica's own, so no more are captured: "
            f"{of_other_replicas[0]}"
        )
    reasons += start.repository.skipped
    raise NoSnapshot(reasons[0] if reasons else _nearest(start))


def _earlier_failure(start: Start, manifest: Manifest) -> str | None:
    if manifest.id in start.attempted:
        return "it failed in this start"
    return None if start.mode == "require" else notes.recall(failure_topic(start, manifest))


def remember_check(manifest: Manifest, passed: bool) -> None:
    if passed != _passed_before(manifest):
        notes.remember(_passed_topic(manifest), "held", _MONTH if passed else 0)


def _check(start: Start, manifest: Manifest, state: State) -> Change | None:
    from ray_ckpt.inputs.check import check  # often while CRIU runs, when time is free

    change = check(state.inputs, start.launch)
    remember_check(manifest, not change)
    return change


def _can_defer_check(start: Start, snapshot: Snapshot, state: State) -> bool:
    """Whether a wasted restore is unlikely, and would cost little and change nothing.

    After an earlier check the digests are known, so the processes do not wait long either.
    """
    unpacked = sum(b.size for b in snapshot.manifest.blobs if b.kind in ("image", "files"))
    harmless = snapshot.tier == "ram" and unpacked <= _SMALL and not state.image.changes_host
    if harmless and state.inputs.outputs:
        from ray_ckpt.lifecycle.outputs import any_absent

        harmless = not any_absent(state.inputs, start.launch)
    return harmless and _passed_before(snapshot.manifest)


def _passed_before(manifest: Manifest) -> bool:
    return bool(notes.recall(_passed_topic(manifest)))


def _passed_topic(manifest: Manifest) -> str:
    return f"held {manifest.key} {manifest.id}"


def _nearest(start: Start) -> str:
    others = islice(start.repository.manifests(start.workload.name), _NEAREST_AMONG)
    try:
        found = within(settings.stall_seconds(), start.repository.location, lambda: list(others))
        changes = [identity.differences(start.identity, other.identity) for other in found]
        if not found and not start.repository.catalog.all_keys():
            return (
                f"there is no snapshot yet: the store {start.repository.location} is new or empty"
            )
    except StoreError:
        changes = []
    if nearest := min(filter(None, changes), key=len, default=None):
        return f"the nearest snapshot differs: {'; '.join(nearest)}"
    return "there is no snapshot yet"
