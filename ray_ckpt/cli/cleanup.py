"""ray-ckpt rm, gc, pin and unpin: the commands that delete snapshots or protect them."""

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, Key, StorageOptions, Store
from ray_ckpt.errors import ConfigError, NoSnapshot
from ray_ckpt.sizes import parse_size, show_size
from ray_ckpt.store import layout

if TYPE_CHECKING:
    from ray_ckpt.store.garbage import Report
    from ray_ckpt.store.repository import Repository

DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would be removed, and stop.")]
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def rm(
    key: Key,
    force: Annotated[bool, typer.Option("--force", help="Delete it even if pinned.")] = False,
    dry_run: DryRun = False,
    store: Store = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Delete a key's snapshots, or one of them, from the store and this node's cache."""
    from ray_ckpt.store import garbage

    with common.selected(key, store, storage_options) as (repository, items):
        if not force and (pinned := [item.folder for item in items if item.pinned]):
            message = f"{pinned[0]} is pinned, so nothing was deleted. Unpin it, or add --force."
            raise common.fail(common.PINNED, message)
        removals = [garbage.Removal(item, "delete", "requested") for item in items]
        report = garbage.carry_out(repository.catalog, removals, garbage.Policy(), dry_run=dry_run)
        _finish(repository, report, dry_run, as_json)


def gc(
    older_than: Annotated[
        str | None, typer.Option(help="Remove what was not used for so long, as in 30d.")
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(min=0, help="Keep this many versions of each model, by last use."),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Remove the least recently used until it fits, as in 500GB.")
    ] = None,
    grace: Annotated[
        str, typer.Option(help="How long running restores may still need a removed snapshot.")
    ] = "15m",
    unfinished_after: Annotated[
        str, typer.Option(help="Remove unfinished and damaged uploads that are idle this long.")
    ] = "1h",
    dry_run: DryRun = False,
    store: Store = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Remove unused chunks and unfinished uploads, and the snapshots past the limits given."""
    from ray_ckpt.store import garbage
    from ray_ckpt.store.inventory import chunk_sizes, list_items

    policy = garbage.Policy(
        older_than=None if older_than is None else _duration("--older-than", older_than),
        keep=keep,
        max_size=None if max_size is None else _size("--max-size", max_size),
        grace=_duration("--grace", grace),
        unfinished_after=_duration("--unfinished-after", unfinished_after),
    )
    with common.opened(store, storage_options) as repository:
        catalog = repository.catalog
        items = list_items(catalog)
        sizes = partial(chunk_sizes, catalog)
        removals = garbage.plan(items, policy, sizes, in_place=repository.location.is_local)
        report = garbage.carry_out(catalog, removals, policy, dry_run=dry_run)
        _finish(repository, report, dry_run, as_json)
    if not as_json and any(removal.action == "retire" for removal in report.removals):
        print(f"Retired snapshots are out of use. A gc that runs {grace} later frees their space.")


def pin(
    key: Key, store: Store = None, storage_options: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Protect snapshots from gc and rm, for example for a rollback."""
    with common.selected(key, store, storage_options) as (repository, matches):
        items = [item for item in matches if item.state == "ready"]
        if not items:
            raise NoSnapshot(f"No snapshot that matches {key!r} is ready for use.")
        for item in items:
            repository.catalog.files.put(f"{item.folder}/{layout.PIN}", b"pinned\n")
    _confirm("Pinned", [item.folder for item in items], as_json)


def unpin(
    key: Key, store: Store = None, storage_options: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Allow gc and rm to delete pinned snapshots again."""
    with common.selected(key, store, storage_options) as (repository, items):
        for item in items:
            repository.catalog.files.delete(f"{item.folder}/{layout.PIN}")
    _confirm("Unpinned", [item.folder for item in items], as_json)


def _size(name: str, text: str) -> int:
    """Parse a size, and require a unit: `--max-size 500` would mean bytes and empty the store."""
    if (size := parse_size(name, text)) and text.strip()[-1].isdigit():
        raise ConfigError(
            f"{name} is {text!r}, which has no unit.", fix="Give a size such as 500GB."
        )
    return size


def _duration(name: str, text: str) -> float:
    if text.strip() == "0":
        return 0
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([smhdw])", text.strip())):
        raise ConfigError(
            f"{name} is {text!r}.", fix="Give a time such as 90s, 15m, 12h, 30d or 2w."
        )
    return float(match[1]) * _SECONDS[match[2]]


def _finish(repository: "Repository", report: "Report", dry_run: bool, as_json: bool) -> None:
    """Drop the removed snapshots from this node's cache, and print the report."""
    removals = report.removals
    for removal in [] if dry_run else removals:
        repository.forget(removal.item.key, removal.item.id)
    if report.problem:
        common.warn(f"No shared chunk was deleted, since {report.problem.rstrip('.')}.")
    if as_json:
        removed = [
            msgspec.to_builtins(v.item) | {"action": v.action, "reason": v.reason} for v in removals
        ]
        return common.print_json({"dry_run": dry_run, "freed": report.freed, "removed": removed})
    if not removals and not report.freed:
        return print("Nothing to remove.")
    if removals:
        rows = [
            (it.item.key, it.item.id, it.item.name, show_size(it.item.size), it.action, it.reason)
            for it in removals
        ]
        common.print_table(("KEY", "ID", "NAME", "SIZE", "ACTION", "REASON"), rows)
    print(f"{'Would free' if dry_run else 'Freed'} {show_size(report.freed)}.")
    if report.in_use:
        print(f"Replicas still use {report.in_use} of them. A gc after they end frees the rest.")


def _confirm(verb: str, folders: list[str], as_json: bool) -> None:
    if as_json:
        common.print_json({verb.lower(): folders})
    else:
        print(*(f"{verb} {folder}" for folder in folders), sep="\n")
