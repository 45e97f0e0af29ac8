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


def failure_topic(manifest: Manifest) -> str:
    return f"restore {manifest.key} {manifest.id}"


def find(
    start: Start, key: str, on_candidate: Callable[[State], None] = lambda state: None
) -> tuple[Snapshot, State]:
    """The first candidate whose inputs hold. `on_candidate` may get a head start on each."""
    reasons, failed_here = [], None
    if start.options.publishing:
        start.repository.forget_unlisted(key)
    for snapshot in start.repository.candidates(key):
        try:
            state = State.of(snapshot.manifest)
            on_candidate(state)
            if change := inputs.check(state.inputs, start.launch):
                reasons.append(change)
            elif start.mode != "require" and (
                why := memory.recall(failure_topic(snapshot.manifest))
            ):
                failed_here = why
            else:
                return snapshot, state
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
