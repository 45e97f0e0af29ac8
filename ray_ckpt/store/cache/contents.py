"""Lists and clears the node cache, whichever stores its entries came from."""

import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError
from ray_ckpt.node import private
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.store import layout
from ray_ckpt.store.cache.tier import Tier, Usage, configured_tiers, written


class Cached(msgspec.Struct, kw_only=True):
    """One snapshot in the node cache, as `ray-ckpt cache ls` shows it."""

    key: str
    id: str
    name: str = ""
    tier: str
    size: int
    last_used: float
    state: str


def list_entries() -> tuple[list[Cached], int]:
    """Return the cached snapshots, the last used first, and the bytes that they take in all."""
    found = [(tier, tier.usage()) for tier in _tiers()]
    entries = [_describe(tier, usage) for tier, usages in found for usage in usages]
    entries.sort(key=lambda entry: entry.last_used, reverse=True)
    return entries, sum(written(usages) for _, usages in found)


def clear(reference: str) -> tuple[list[Cached], int]:
    """Delete the entries that match a prefix of KEY or KEY/ID. Returns them and the bytes freed."""
    key, _, snapshot_id = reference.strip().partition("/")
    removed = []
    freed = 0
    for tier in _tiers():
        usages = tier.usage()
        staying = []
        for usage in usages:
            entry = _describe(tier, usage)
            if chosen := entry.key.startswith(key) and entry.id.startswith(snapshot_id):
                with private.translated(f"the cache {tier.root}"):
                    tier.temp.delete_when_unused(usage.path)
                removed.append(entry)
            if usage.in_use or not chosen:
                staying.append(usage)
        freed += written(usages) - written(staying)
    return removed, freed


def _tiers() -> Iterator[Tier]:
    private.check_cache(settings.cache_dir())
    return (tier for tier in configured_tiers(settings.cache_dir()) if tier.is_safe())


def _describe(tier: Tier, usage: Usage) -> Cached:
    *_, key, snapshot_id = usage.path.split(".")
    size = written([usage])
    state = "in use" if usage.in_use else "partial" if size < usage.reserved else "ready"
    entry = Cached(
        key=key, id=snapshot_id, tier=tier.name, size=size, last_used=usage.last_used, state=state
    )
    with (
        suppress(OSError, CheckpointError),
        open(os.path.join(usage.path, layout.MANIFEST), "rb") as file,
    ):
        entry.name = manifest_file.decode(file.read()).name
    return entry
