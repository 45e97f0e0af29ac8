"""ray-ckpt cache ls and cache clear."""

from typing import Annotated

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson
from ray_ckpt.sizes import show_size

cache = typer.Typer(help="List or empty this node's cache.", no_args_is_help=True)


@cache.command()
def ls(as_json: AsJson = False) -> None:
    """List the cached snapshots of every store, the last used first."""
    from ray_ckpt.store.cache import contents

    entries, total = contents.list_entries()
    if as_json:
        return common.print_json(entries)
    if not entries:
        return print("The node cache is empty.")
    common.print_table(
        ("KEY", "ID", "NAME", "TIER", "SIZE", "USED", "STATE"),
        [
            (e.key, e.id, e.name, e.tier, show_size(e.size), common.show_time(e.last_used), e.state)
            for e in entries
        ],
    )
    print(f"{show_size(total)} in all, with shared files counted once.")


@cache.command()
def clear(
    key: Annotated[str, typer.Argument(help="Only this KEY or KEY/ID. A prefix will do.")] = "",
    as_json: AsJson = False,
) -> None:
    """Delete cached snapshots. The store keeps them, and running replicas are not disturbed."""
    from ray_ckpt.store.cache import contents

    removed, freed = contents.clear(key)
    if key and not removed:
        raise common.fail(
            common.NOT_FOUND, f"`ray-ckpt cache ls` has nothing that matches {key!r}."
        )
    if as_json:
        return common.print_json({"freed": freed, "removed": removed})
    print(f"Removed {len(removed)} snapshot(s) from the cache, and freed {show_size(freed)}.")
    if in_use := sum(entry.state == "in use" for entry in removed):
        print(f"The files of {in_use} stay until their replicas end.")
