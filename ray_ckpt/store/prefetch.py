"""Downloads a snapshot into the node cache before a replica needs it."""

import os
from contextlib import closing, suppress
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, NoSnapshot, StoreError
from ray_ckpt.sizes import show_size
from ray_ckpt.store.remote.store import CachedStore
from ray_ckpt.store.repository import Repository
from ray_ckpt.store.snapshot import Snapshot


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot to prefetch, in a form that can be sent to another node."""

    store: str
    storage_options: dict[str, Any]
    key: str
    id: str
    runtime_env: dict[str, Any] = {}


class Result(msgspec.Struct, kw_only=True):
    """What one node did with a Request: the cache tier that it filled, or else its error."""

    node: str = ""
    key: str
    id: str
    tier: str | None = None
    problem: str | None = None
    cause: str | None = None


def fill_cache(request: Request) -> Result:
    """Carry out a request on this node. A failure is reported in the result."""
    result = Result(node=os.uname().nodename, key=request.key, id=request.id)
    try:
        repository = Repository(request.store, request.storage_options)
        result.tier = prefetch(repository, request.key, request.id)
    except CheckpointError as error:
        result.problem = str(error)
        result.cause = error.cause
    return result


def prefetch(repository: Repository, key: str, snapshot_id: str) -> str:
    """Download a snapshot into the node cache and check it. Returns the tier that it is in."""
    damage = None
    for snapshot in repository.candidates(key):
        with closing(snapshot):
            if snapshot.manifest.id != snapshot_id:
                continue
            try:
                if snapshot.destination() is None:
                    raise NoRoom(
                        f"The node cache has no space for {show_size(snapshot.manifest.size)}.",
                        fix="Raise RAY_CKPT_CACHE_SIZE, or set RAY_CKPT_CACHE_DIR to a larger "
                        "disk.",
                    )
                snapshot.check(snapshot.manifest.blobs)
            except Damaged as error:
                damage = error.restated(f"Snapshot {key}/{snapshot_id} is damaged. {error.problem}")
                repository.forget(key, snapshot_id, damaged=True)
                continue
            return _cached_tier(repository, snapshot)
    if refusal := repository.skipped.get(f"{key}/{snapshot_id}"):
        damage = damage or Damaged(refusal)
    raise damage or NoSnapshot(f"Snapshot {key}/{snapshot_id} is gone.")


def _cached_tier(repository: Repository, snapshot: Snapshot) -> str:
    if not isinstance(repository.store, CachedStore):
        return snapshot.tier
    for cached in repository.store.cache.snapshots(snapshot.manifest.key):
        with closing(cached):
            if cached.manifest.id == snapshot.manifest.id:
                # This saves the request with which the first start checks that the store still has
                # the snapshot.
                with suppress(StoreError):
                    repository.store.recheck(cached.manifest.key, cached.manifest.id)
                return cached.tier
    raise NoRoom(
        "The node cache was cleared, or its disk filled up, during the download.",
        fix="Try again, or set RAY_CKPT_CACHE_DIR to a larger disk.",
    )
