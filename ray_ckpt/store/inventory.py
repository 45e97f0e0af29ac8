"""Everything that a store holds, usable or not, as an operator sees it."""

import calendar
import time
from typing import Literal

import msgspec

from ray_ckpt.errors import ConfigError, Damaged, NoSnapshot, Unsupported
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog

State = Literal["ready", "unfinished", "retired", "damaged", "unsupported"]


class Item(msgspec.Struct, kw_only=True):
    key: str
    id: str
    name: str = ""
    state: State = "ready"
    created: float
    modified: float  # the latest write to its folder
    size: int
    sealed: bool = False
    pinned: bool = False
    problem: str | None = None

    @property
    def folder(self) -> str:
        return f"{self.key}/{self.id}"


def survey(catalog: Catalog, folders: list[str] | None = None) -> list[Item]:
    """Newest first. It needs no sealing key."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(catalog.files.streams) as pool:
        if folders is None:
            folders = [
                one for some in pool.map(catalog.folders, catalog.all_keys()) for one in some
            ]
        items = [item for item in pool.map(lambda one: _examine(catalog, one), folders) if item]
    return sorted(items, key=lambda item: (item.created, item.id), reverse=True)


def select(catalog: Catalog, reference: str) -> list[Item]:
    """The snapshots that KEY or KEY/ID names. Either part may be shortened while it is unique."""
    key, slash, snapshot_id = reference.strip().rstrip("/").partition("/")
    if not key:
        raise ConfigError("Give a snapshot's key. `ray-ckpt ls` lists them.")
    keys = [one for one in catalog.all_keys() if one.startswith(key)]
    folders = [one for name in ([key] if key in keys else keys) for one in catalog.folders(name)]
    items = survey(
        catalog, [one for one in folders if one.partition("/")[2].startswith(snapshot_id)]
    )
    meanings = sorted({item.folder if slash else item.key for item in items})
    if len(meanings) > 1:
        raise ConfigError(f"{reference!r} could mean {', '.join(meanings[:5])}. Give more of it.")
    if not items:
        raise NoSnapshot(
            f"No snapshot in {catalog.files.location} matches {reference!r}. "
            "`ray-ckpt ls` lists them."
        )
    return items


def remove_abandoned(catalog: Catalog, key: str) -> None:
    """Delete what writers of this key left behind when they died."""
    for folder in catalog.folders(key):
        if layout.MANIFEST not in catalog.files.names(folder):
            item = _examine(catalog, folder)
            if item and item.state == "unfinished" and is_older(item, layout.ABANDONED_SECONDS):
                catalog.remove(folder)


def is_older(item: Item, seconds: float) -> bool:
    return seconds == 0 or time.time() - item.modified > seconds


def _examine(catalog: Catalog, folder: str) -> Item | None:
    if not (files := catalog.files.listing(folder)):
        return None
    key, _, snapshot_id = folder.partition("/")
    try:
        begun = float(calendar.timegm(time.strptime(snapshot_id[:15], "%Y%m%dt%H%M%S")))
    except ValueError:
        begun = 0.0
    item = Item(
        key=key,
        id=snapshot_id,
        created=begun,
        modified=max(info.modified or begun for info in files.values()),
        size=sum(info.size for info in files.values()),
        pinned=layout.PIN in files,
    )
    try:
        data = catalog.read(folder)
        manifest = manifest_file.decode(data)
        item.name, item.created, item.size = manifest.name, manifest.created, manifest.size
        item.sealed = manifest_file.is_sealed(data)
        _check_whole(manifest, folder, {name: info.size for name, info in files.items()})
    except FileNotFoundError:
        item.state = "retired" if layout.RETIRED in files else "unfinished"
    except Damaged as error:
        item.state, item.problem = "damaged", str(error)
    except Unsupported as error:
        item.state, item.problem = "unsupported", str(error)
    return item


def _check_whole(manifest: Manifest, folder: str, sizes: dict[str, int]) -> None:
    if f"{manifest.key}/{manifest.id}" != folder:
        raise Damaged(f"the manifest belongs to {manifest.key}/{manifest.id}")
    if layout.MANIFEST not in sizes:  # it appeared after the listing, and so may blobs have
        raise FileNotFoundError
    for blob in manifest.blobs:
        size = sizes.get(layout.blob_file(blob.name))
        if size is None:
            raise Damaged(f"the blob {blob.name} is missing")
        if size != blob.size and sizes[layout.MANIFEST]:  # a web server's index gives no sizes
            raise Damaged(f"the blob {blob.name} has {size} bytes, not {blob.size}")
