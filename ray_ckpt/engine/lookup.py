"""Finds a snapshot that may be used, or says why there is none."""

from collections.abc import Callable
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
_DAY = 86400


def failure_topic(manifest: Manifest) -> str:
    return f"restore {manifest.key} {manifest.id}"


class Outdated(Exception):
    """The check that was put off has failed."""


class Found:
    """A snapshot to restore. Nothing of it may run before `confirm` has returned."""

    def __init__(self, start: Start, snapshot: Snapshot, state: State, checked: bool) -> None:
        self._start, self.snapshot, self.state, self._checked = start, snapshot, state, checked

    def confirm(self) -> None:
        if self._checked:
            return
        start = self._start
        with start.phases("lookup.inputs"):
            if inputs.check(self.state.inputs, start.launch):
                memory.remember(_miss_topic(self.snapshot.manifest), "outdated", _DAY)
                raise Outdated
        self._checked = True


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
            if change := inputs.check(state.inputs, start.launch):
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


def _worth_a_try(snapshot: Snapshot, state: State) -> bool:
    """Whether a restore in vain would download nothing, change nothing, and be the first."""
    harmless = snapshot.tier != "store" and not state.image.leaves_traces
    return harmless and not memory.recall(_miss_topic(snapshot.manifest))


def _miss_topic(manifest: Manifest) -> str:
    return f"miss {manifest.key} {manifest.id}"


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
