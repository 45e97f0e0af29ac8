"""Chooses the snapshots that gc removes, and removes them without breaking running restores.

A snapshot that may be downloading is first retired: its manifest is deleted, and its blobs stay for
a grace period.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

import msgspec

from ray_ckpt.errors import Damaged, Unsupported
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.chunks import collector
from ray_ckpt.store.inventory import Item, is_older, is_read_in_place
from ray_ckpt.store.local_files import LocalFiles


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    older_than: float | None = None
    keep: int | None = None  # How many versions of each model to keep.
    max_size: int | None = None
    # For how many seconds a running restore may need a retired snapshot's blobs.
    grace: float = 900
    unfinished_after: float = layout.ABANDONED_SECONDS


class Removal(msgspec.Struct, frozen=True):
    item: Item
    action: Literal["delete", "retire"]
    reason: str


class Report(msgspec.Struct):
    removals: list[Removal] = []
    freed: int = 0
    in_use: int = 0  # How many removed snapshots keep their files until their replicas end.
    problem: str | None = None  # Why no shared chunk could be deleted.


ChunkSizes = Callable[[Item], dict[bytes, int]]


def plan(items: list[Item], policy: Policy, chunks: ChunkSizes, *, in_place: bool) -> list[Removal]:
    """Choose what to remove. Pinned snapshots, and those of a later format, always stay."""
    removals = []
    kept = []
    counts: Counter[tuple[str, ...]] = Counter()

    def evict(item: Item, reason: str) -> None:
        # A replica that reads a snapshot in place holds a lock that delays the deletion. A download
        # holds no lock in the store, so it needs the grace period.
        at_once = policy.grace == 0 or (in_place and not item.sealed)
        removals.append(Removal(item, "delete" if at_once else "retire", reason))

    for item in sorted(items, key=lambda item: item.last_used, reverse=True):
        if item.pinned or item.state == "unsupported":
            continue
        if item.state != "ready":
            if is_older(item, policy.grace if item.state == "retired" else policy.unfinished_after):
                removals.append(Removal(item, "delete", item.state))
            continue
        model = _model_of(item)
        counts[model] += 1
        if policy.older_than is not None and time.time() - item.last_used > policy.older_than:
            evict(item, "age")
        elif policy.keep is not None and counts[model] > policy.keep:
            evict(item, "count")
        else:
            kept.append(item)
    if policy.max_size is not None:
        pinned = [item for item in items if item.pinned]
        fitting = _count_fitting(pinned + kept, policy.max_size, chunks) - len(pinned)
        for item in reversed(kept[max(fitting, 0) :]):
            evict(item, "size")
    return removals


def _model_of(item: Item) -> tuple[str, ...]:
    """Identify the model of which a snapshot is a version.

    A snapshot with no model id may be the only one of its model, so it counts as a model of its
    own.
    """
    return item.application, item.name, item.model_id or item.folder


def _count_fitting(items: list[Item], limit: int, chunks: ChunkSizes) -> int:
    """Count how many of the first items fit in `limit` bytes. A shared chunk counts once."""
    total = 0
    counted = set[bytes]()
    for count, item in enumerate(items):
        sizes = chunks(item)
        total += item.size - item.in_chunks + sum(map(sizes.__getitem__, sizes.keys() - counted))
        counted.update(sizes)
        if total > limit:
            return count
    return len(items)


def carry_out(
    catalog: Catalog, removals: list[Removal], policy: Policy, *, dry_run: bool
) -> Report:
    """Remove the snapshots, and then the shared chunks that nothing needs any more.

    A snapshot that was pinned, or whose upload finished, after the plan was made is skipped.
    """
    files = catalog.files
    report = Report()
    deleted = set()
    for removal in removals:
        folder = removal.item.folder
        listing = files.listing(folder)
        finished = removal.reason == "unfinished" and layout.MANIFEST in listing
        if finished or (layout.PIN in listing and removal.reason != "requested"):
            continue
        report.removals.append(removal)
        if removal.action == "delete" and is_read_in_place(catalog, folder):
            report.in_use += 1
        elif removal.action == "delete":
            deleted.add(folder)
            report.freed += sum(it.size for name, it in listing.items() if ".blob" in name)
        if dry_run:
            continue
        if removal.action == "delete":
            catalog.remove(folder)
        else:
            catalog.write_time(folder, layout.RETIRED)
            files.delete(f"{folder}/{layout.MANIFEST}")
    if isinstance(files, LocalFiles) and not dry_run:
        files.temp.sweep()
    try:
        if dry_run:
            report.freed += collector.estimate(catalog, policy.unfinished_after, deleted)
        else:
            report.freed += collector.collect(catalog, policy.unfinished_after)
    except (Damaged, Unsupported) as error:
        report.problem = str(error)
    return report
