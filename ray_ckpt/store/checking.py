"""Reading whole snapshots to check them, in the store or on their way into the cache."""

import os
from contextlib import closing
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, NoSnapshot
from ray_ckpt.store import limits, room
from ray_ckpt.store.base import FolderSnapshot, Snapshot
from ray_ckpt.store.cached import CachedStore
from ray_ckpt.store.catalog import open_record
from ray_ckpt.store.download import Download
from ray_ckpt.store.folder import Folder, Limbo
from ray_ckpt.store.repository import Repository


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot to prefetch, in a form that can be sent to another node."""

    store: str
    storage_options: dict[str, Any]
    key: str
    id: str
    runtime_env: dict[str, Any] = {}


class Outcome(msgspec.Struct, kw_only=True):
    node: str = ""
    key: str
    id: str
    tier: str | None = None
    problem: str | None = None
    cause: str | None = None


def fill(order: Order) -> Outcome:
    outcome = Outcome(node=os.uname().nodename, key=order.key, id=order.id)
    try:
        outcome.tier = prefetch(Repository(order.store, order.storage_options), order.key, order.id)
    except CheckpointError as error:
        outcome.problem, outcome.cause = str(error), error.cause
    return outcome


def verify(repository: Repository, folder: str) -> list[str]:
    """What is wrong with the store's copy. It changes nothing, and does not use the cache."""
    catalog, root = repository.catalog, repository.location.url
    snapshot: Snapshot
    try:
        record = open_record(catalog.read(folder), folder, catalog.secret)
        if isinstance(repository.store, CachedStore):
            snapshot = Download(record, catalog, None, limits.stall_seconds())
        else:
            held = Folder(os.path.join(root, folder))
            snapshot = FolderSnapshot(record.manifest, "disk", held, Limbo(root), lambda: None)
    except FileNotFoundError:
        return ["the manifest is missing"]
    except Damaged as error:
        return [str(error)]
    problems = []
    with closing(snapshot):
        for blob in record.manifest.blobs:
            try:
                snapshot.check([blob])
            except Damaged as error:
                problems.append(str(error))
    return problems


def prefetch(repository: Repository, key: str, snapshot_id: str) -> str:
    """Bring a snapshot into this node's cache, checked. Returns the tier that now holds it."""
    damage = None
    for snapshot in repository.candidates(key):
        with closing(snapshot):
            if snapshot.manifest.id != snapshot_id:
                continue
            if isinstance(snapshot, Download) and snapshot.destination() is None:
                raise _no_room(snapshot)
            try:
                snapshot.check(snapshot.manifest.blobs)
            except Damaged as error:
                damage = Damaged(f"Snapshot {key}/{snapshot_id} is damaged. {error}")
                repository.forget(key, snapshot_id)
                continue
            return _cached_tier(repository, snapshot)
    if refusals := [reason for reason in repository.skipped if snapshot_id in reason]:
        damage = damage or Damaged(refusals[0])
    raise damage or NoSnapshot(f"Snapshot {key}/{snapshot_id} is gone.")


def _cached_tier(repository: Repository, snapshot: Snapshot) -> str:
    if not isinstance(repository.store, CachedStore):
        return snapshot.tier
    for cached in repository.store.cache.snapshots(snapshot.manifest.key):
        with closing(cached):
            if cached.manifest.id == snapshot.manifest.id:
                return cached.tier
    raise _no_room(snapshot)


def _no_room(snapshot: Snapshot) -> NoRoom:
    return NoRoom(
        f"The node cache has no room for {room.show_size(snapshot.manifest.size)}. Raise "
        "RAY_CKPT_CACHE_SIZE, or set RAY_CKPT_CACHE_DIR to a larger disk."
    )
