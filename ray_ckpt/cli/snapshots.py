"""ray-ckpt ls, inspect and verify: the commands that change nothing."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, Key, StorageOptions, Store
from ray_ckpt.errors import Damaged, Unsupported
from ray_ckpt.sizes import show_size

if TYPE_CHECKING:
    from ray_ckpt.store.catalog import Catalog
    from ray_ckpt.store.inventory import Item

_COLUMNS = (
    *("KEY", "ID", "NAME", "CREATED", "SIZE", "STATE"),
    *("APP", "USED", "OWN", "SHARED", "MODEL"),
)

_BY_DRIVER = "gpu_driver_bytes"
_WHY_BY_DRIVER = {
    "small": "small allocations",
    "graphs": "allocations inside CUDA graphs",
    "ranks": "the buffers of NCCL and its like",
    "unsupported": "special memory, or calls that ray-ckpt cannot follow",
}


def ls(
    name: Annotated[str | None, typer.Option(help="Only the snapshots of this workload.")] = None,
    store: Store = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """List the snapshots in a store, newest first."""
    from ray_ckpt.store.inventory import list_items, shared_sizes

    with common.opened(store, storage_options) as repository:
        sizes = shared_sizes(repository.catalog, every := list_items(repository.catalog))
    items = [pair for pair in zip(every, sizes, strict=True) if name in (None, pair[0].name)]
    if as_json:
        common.print_json([msgspec.to_builtins(item) | size for item, size in items])
    elif not items:
        location = repository.location
        absent = location.is_local and not os.path.isdir(location.url)
        print(f"No snapshots in {location}{', which does not exist' if absent else ''}.")
    else:
        common.print_table(_COLUMNS, (_row(item, **size) for item, size in items))


def _row(item: "Item", own: int, shared: int) -> tuple[str, ...]:
    made = item.key, item.id, item.name, common.show_time(item.created), show_size(item.size)
    use = item.application or "-", common.show_time(item.last_used)
    return *made, _state(item), *use, show_size(own), show_size(shared), item.model_id or "-"


def inspect(
    key: Key, store: Store = None, storage_options: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Show what a snapshot was made from and what it contains."""
    from ray_ckpt.cli import recorded

    with common.selected(key, store, storage_options) as (repository, items):
        found = [(item, _details(repository.catalog, item)) for item in items]
    if as_json:
        return common.print_json([msgspec.to_builtins(item) | details for item, details in found])
    for index, (item, details) in enumerate(found):
        rows = [
            ("snapshot", item.folder),
            ("name", item.name),
            ("application", item.application or "-"),
            ("model", item.model_id or "-"),
            ("created", common.show_time(item.created)),
            ("last used", common.show_time(item.last_used)),
            ("state", _state(item) + (f": {item.problem}" if item.problem else "")),
            ("size", show_size(item.size)),
        ]
        for kind in dict.fromkeys(blob["kind"] for blob in details["blobs"]):
            rows.append(
                (f"  {kind}", _sizes([it for it in details["blobs"] if it["kind"] == kind]))
            )
        rows += _fact_rows(details["facts"])
        if details["identity"]:
            rows += [("identity", ""), *((f"  {k}", v) for k, v in details["identity"].items())]
        if details["inputs"]:
            rows += recorded.rows(details["inputs"])
        elif details["identity"]:
            rows.append(("not shown", "its inputs, since another release recorded them"))
        if details["hidden"]:
            rows.append(("not shown", f"its identity, facts and inputs, since {details['hidden']}"))
        print(end="\n" if index else "")
        common.print_table((), rows)


def _fact_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """The facts, with the GPU memory that the driver has saved divided by its reasons."""
    rows = [(name, str(value)) for name, value in facts.items() if not name.startswith(_BY_DRIVER)]
    if total := facts.get(_BY_DRIVER):
        parts = {why: facts.get(f"{_BY_DRIVER}_{name}", 0) for name, why in _WHY_BY_DRIVER.items()}
        parts["the CUDA context, with its code and textures"] = total - sum(parts.values())
        rows.append(("GPU memory saved by the driver, which is slower", show_size(total)))
        rows += [(f"  {why}", show_size(size)) for why, size in parts.items() if size > 0]
    return rows


def verify(
    key: Key, store: Store = None, storage_options: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Read every byte of a snapshot in the store, and check it. Exits with 4 if it is damaged."""
    from ray_ckpt.store.verify import find_problems
    from ray_ckpt.workloads.server.progress import showing_transfers

    results: list[dict[str, Any]] = []
    with common.selected(key, store, storage_options) as (repository, items):
        published = [item for item in items if item.state not in ("unfinished", "retired")]
        for item in published or items:
            try:
                with showing_transfers("Verifying"):
                    problems = find_problems(repository, item.folder)
                result = "damaged" if problems else "ok"
            except Unsupported as error:
                problems = [str(error)]
                result = "refused"
            results.append({"key": item.key, "id": item.id, "result": result, "problems": problems})
    if as_json:
        common.print_json(results)
    else:
        rows = [(it["key"], it["id"], it["result"], " ".join(it["problems"])) for it in results]
        common.print_table(("KEY", "ID", "RESULT", "PROBLEMS"), rows)
    if any(one["result"] != "ok" for one in results):
        raise typer.Exit(common.DAMAGED)


def _state(item: "Item") -> str:
    return item.state + (", sealed" if item.sealed else "") + (", pinned" if item.pinned else "")


def _details(catalog: "Catalog", item: "Item") -> dict[str, Any]:
    """Read the snapshot's manifest. If its sealed part cannot be read, `hidden` says why."""
    from ray_ckpt.cli import recorded
    from ray_ckpt.snapshot import manifest_file
    from ray_ckpt.store.catalog import open_record

    try:
        manifest = manifest_file.decode(data := catalog.read(item.folder))
    except (FileNotFoundError, Damaged, Unsupported):
        unknown = dict.fromkeys(("format", "inputs", "hidden"))
        return {"identity": {}, "facts": {}, "blobs": [], **unknown}
    hidden = None
    if item.sealed:
        try:
            manifest = open_record(data, item.folder, catalog.sealing_key).manifest
        except (Damaged, Unsupported) as error:
            hidden = str(error)
    return {
        "format": manifest.format,
        "identity": manifest.identity,
        "facts": manifest.facts,
        "blobs": [
            {"name": it.name, "kind": it.kind, "size": it.size, "stored": it.size_in_store}
            for it in manifest.blobs
        ],
        "inputs": None if hidden else recorded.describe(manifest),
        "hidden": hidden,
    }


def _sizes(blobs: list[dict[str, Any]]) -> str:
    stored = show_size(sum(blob["stored"] for blob in blobs))
    decoded = show_size(sum(blob["size"] for blob in blobs))
    text = f"{stored} in {len(blobs)} blob(s)"
    return text if decoded == stored else f"{text}, and {decoded} on a node"
