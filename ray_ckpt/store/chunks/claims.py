"""Finds the chunks that gc must keep. A snapshot claims every address in its chunk map.

Unfinished uploads and retired snapshots claim their chunks too. In a folder store, so do drafts,
and snapshots that were deleted while in use.
"""

import os
from collections.abc import Container
from contextlib import suppress

from ray_ckpt.errors import Damaged, Unsupported
from ray_ckpt.snapshot.chunk_map import ChunkFile
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.files import map_requests
from ray_ckpt.store.folder import IN_USE, TEMP_NAME, is_locked


class Claims:
    """The claims of all of a store's snapshots, except those in the folders `without`."""

    def __init__(self, catalog: Catalog, without: Container[str] = ()) -> None:
        self.addresses: set[bytes] = set()
        self.files: dict[str, list[ChunkFile]] = {}  # The chunk files that each folder's map names.
        self.in_use: set[str] = set()  # The chunk files that running replicas read in place.
        self._catalog = catalog
        self._without = without

    def update(self) -> None:
        """Add every claim that was made before this call. Raises if one cannot be read."""
        # A folder can move while we list: out of the temporary area when it is published, and back
        # when it is deleted. Reading in this order finds it at least once.
        self._read(self._temporary())
        self._read(self._catalog.all_folders())
        self._read(self._temporary())

    def _temporary(self) -> list[str]:
        names = filter(TEMP_NAME.match, self._catalog.files.names(layout.TEMP))
        return [f"{layout.TEMP}/{name}" for name in names]

    def _read(self, folders: list[str]) -> None:
        # A folder's addresses never change, so each map is read once.
        new = [one for one in folders if one not in self.files and one not in self._without]
        map_requests(self._catalog.files, self._add, new)
        if (location := self._catalog.files.location).is_local:
            for folder in folders:
                if is_locked(os.path.join(location.url, folder), IN_USE):
                    self.in_use.update(file.name for file in self.files.get(folder, ()))

    def _add(self, folder: str) -> None:
        try:
            with suppress(FileNotFoundError):
                chunks = self._catalog.chunks.read_map(folder)
                self.addresses.update(chunks.sizes())
                self.files[folder] = chunks.files
        except (Damaged, Unsupported) as error:
            raise type(error)(f"snapshot {folder} may need any of them, and {error}") from None
