"""Finds a snapshot that may be used, or says why there is none."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from ray_ckpt.engine.start import Start
from ray_ckpt.engine.state import State
from ray_ckpt.errors import Damaged, NoSnapshot, RestoreFailed, StoreError
from ray_ckpt.snapshot import identity, inputs
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import limits, memory
from ray_ckpt.store.files import within
from ray_ckpt.store.repository import Snapshot

_NEAREST_AMONG = 50
_MONTH = 30 * 86400
_LITTLE = 256 << 20


def failure_topic(manifest: Manifest) -> str:
    return f"restore {manifest.key} {manifest.id}"


class Outdated(Exception):
    """The check that was put off has failed."""


class Found:
    """A snapshot to restore. Unless it is `checked`, nothing of it may run before `confirm`."""

    def __init__(self, start: Start, snapshot: Snapshot, state: State, checked: bool) -> None:
        self._start, self.snapshot, self.state, self.checked = start, snapshot, state, checked

    def confirm(self) -> None:
        if self.checked:
            return
        # After an error, the check that is not put off meets it again, or gets past it.
        with self._start.phases("lookup.inputs"), suppress(Exception):
            self.checked = not _check(self._start, self.snapshot.manifest, self.state)
        if not self.checked:
            raise Outdated


def find(
    start: Start,
    key: str,
    on_candidate: Callable[[State], None] = lambda state: None,
    hopeful: bool = False,
) -> Found:
    """The first candidate whose inputs hold. `on_candidate` may get a head start on each.

    If `hopeful`, the check of a likely one is put off, to be done while CRIU works.
    """
    reasons, failed_here = [], None
    if start.options.publishing:
        start.repository.forget_unlisted(key)
    for snapshot in start.repository.candidates(key):
        try:
            state = State.of(snapshot.manifest)
            on_candidate(state)
            failure = start.mode != "require" and memory.recall(failure_topic(snapshot.manifest))
            if hopeful and not failure and _worth_a_try(snapshot, state):
                return Found(start, snapshot, state, checked=False)
            if change := _check(start, snapshot.manifest, state):
                reasons.append(change)
            elif failure:
                failed_here = failure
            else:
                return Found(start, snapshot, state, checked=True)
        except Damaged as error:
            reasons.append(f"a snapshot is damaged: {error}")
            snapshot.discard()
        except BaseException:
            snapshot.close()
            raise
        snapshot.close()
    if failed_here:
        raise RestoreFailed(f"a restore failed on this node a short while ago: {failed_here}")
    reasons += start.repository.skipped
    raise NoSnapshot(reasons[0] if reasons else _nearest(start))


def note_verdict(manifest: Manifest, held: bool) -> None:
    if held != _held_before(manifest):
        memory.remember(_held_topic(manifest), "held", _MONTH if held else 0)


def _check(start: Start, manifest: Manifest, state: State) -> str | None:
    change = inputs.check(state.inputs, start.launch)
    note_verdict(manifest, not change)
    return change


def _worth_a_try(snapshot: Snapshot, state: State) -> bool:
    """Whether a restore in vain is unlikely, and would cost little and change nothing.

    After an earlier check the digests are known, so the processes do not wait long either.
    """
    unpacked = sum(b.size for b in snapshot.manifest.blobs if b.kind in ("image", "files"))
    harmless = snapshot.tier == "ram" and unpacked <= _LITTLE and not state.image.leaves_traces
    return harmless and _held_before(snapshot.manifest)


def _held_before(manifest: Manifest) -> bool:
    return bool(memory.recall(_held_topic(manifest)))


def _held_topic(manifest: Manifest) -> str:
    return f"held {manifest.key} {manifest.id}"


def _nearest(start: Start) -> str:
    others = islice(start.repository.manifests(start.workload.name), _NEAREST_AMONG)
    try:
        found = within(limits.stall_seconds(), start.repository.location, lambda: list(others))
        changes = [identity.differences(start.identity, other.identity) for other in found]
    except StoreError:
        changes = []
    if nearest := min(filter(None, changes), key=len, default=None):
        return f"the nearest snapshot differs: {'; '.join(nearest)}"
    return "there is no snapshot yet"
