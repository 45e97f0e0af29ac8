"""Garbage collection: deciding what goes, and deleting it without hurting running restores."""

import time
from collections import Counter
from typing import Literal

import msgspec

from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.inventory import Item, is_older
from ray_ckpt.store.local_files import LocalFiles


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    older_than: float | None = None
    keep: int | None = None  # for each workload name
    max_size: int | None = None
    grace: float = 900  # how long a running restore may need a retired snapshot's blobs
    unfinished_after: float = layout.ABANDONED_SECONDS


class Verdict(msgspec.Struct, frozen=True):
    item: Item
    action: Literal["delete", "retire"]
    reason: str


def plan(items: list[Item], policy: Policy, *, in_place: bool) -> list[Verdict]:
    """`items` are newest first. Pinned ones, and those of a later format, always stay."""
    verdicts, kept = [], []
    counts: Counter[str] = Counter()

    def evict(item: Item, reason: str) -> None:
        # Readers in place hold a lock that keeps the bytes. Others cannot make themselves known.
        at_once = policy.grace == 0 or (in_place and not item.sealed)
        verdicts.append(Verdict(item, "delete" if at_once else "retire", reason))

    for item in items:
        if item.pinned or item.state == "unsupported":
            continue
        if item.state != "ready":
            if is_older(item, policy.grace if item.state == "retired" else policy.unfinished_after):
                verdicts.append(Verdict(item, "delete", item.state))
            continue
        counts[item.name] += 1
        if policy.older_than is not None and time.time() - item.created > policy.older_than:
            evict(item, "age")
        elif policy.keep is not None and counts[item.name] > policy.keep:
            evict(item, "count")
        else:
            kept.append(item)
    if policy.max_size is not None:
        total = sum(item.size for item in kept) + sum(item.size for item in items if item.pinned)
        while kept and total > policy.max_size:
            total -= kept[-1].size
            evict(kept.pop(), "size")
    return verdicts


def carry_out(catalog: Catalog, verdicts: list[Verdict]) -> list[Verdict]:
    """Returns those that still held: a snapshot may have been pinned or finished meanwhile."""
    files, done = catalog.files, []
    for verdict in verdicts:
        folder = verdict.item.folder
        names = files.names(folder)
        if layout.PIN in names or (verdict.reason == "unfinished" and layout.MANIFEST in names):
            continue
        if verdict.action == "delete":
            catalog.remove(folder)
        else:
            files.put(f"{folder}/{layout.RETIRED}", str(time.time()).encode())
            files.delete(f"{folder}/{layout.MANIFEST}")
        done.append(verdict)
    if isinstance(files, LocalFiles):
        files.limbo.sweep()
    return done
