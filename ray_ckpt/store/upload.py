"""A draft in the node cache, and its way into the store: blobs first, the manifest last."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ray_ckpt.errors import StoreError
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import layout, private
from ray_ckpt.store.base import Draft, Upload
from ray_ckpt.store.cache import Cache
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.files import PIECE, retry, stalled
from ray_ckpt.store.folder import WRITER, Folder
from ray_ckpt.store.inventory import remove_abandoned
from ray_ckpt.store.tier import set_reserved

if TYPE_CHECKING:
    from ray_ckpt.store.sealing import Seal

_STREAMS = 8
_ATTEMPTS = 6
_LOOK_SECONDS = 10.0
# Progress shows only once a whole part is sent, and no replica waits for an upload.
_PATIENCE = 3


class CachedDraft(Draft):
    def __init__(self, key: str, size: int, catalog: Catalog, cache: Cache, stall: float) -> None:
        self._catalog, self._cache, self._stall = catalog, cache, stall
        self._home, folder = cache.reserve(size)
        super().__init__(key, layout.new_id(), self._home.name, folder, self._home.limbo)

    def _publish(self, manifest: Manifest) -> Upload:
        # Replicas on this node need not wait for the upload. If we die, they drop the entry.
        with suppress(OSError):
            self._folder.claim(WRITER)
            set_reserved(self._folder, manifest.size)
            private.write_file(layout.UPLOADING, b"", self._folder.fd)
            data = _manifest_file(manifest, self._seal(manifest))
            private.write_file(layout.MANIFEST, data, self._folder.fd)
            entry = self._cache.path(self._home, self.key, self.id)
            os.rename(self._folder.path, entry)
            self._folder.path = entry
        return Upload(partial(self._upload_and_keep, manifest), background=True)

    def _upload_and_keep(self, manifest: Manifest) -> None:
        try:
            if not self._catalog.equals(manifest) and self._send(manifest):
                with suppress(OSError):
                    self._folder.unlink(layout.UPLOADING)
                    if self._home.make_room(0):
                        self._folder.close()
        finally:
            self._drop()
        with suppress(StoreError):
            remove_abandoned(self._catalog, self.key)

    def _send(self, manifest: Manifest) -> bool:
        """False if an equal snapshot got there first."""
        catalog, files, place = self._catalog, self._catalog.files, f"{self.key}/{self.id}"
        seal = self._seal(manifest)
        sender = _Sender(catalog, manifest, self._folder, seal, self._stall * _PATIENCE)
        whole = False
        try:
            if not sender.run() or catalog.equals(manifest):
                return False
            stored = files.listing(place)
            for blob in manifest.blobs:
                info = stored.get(layout.blob_file(blob.name))
                if info is None or info.size != blob.size:
                    raise StoreError(f"The blob {blob.name} did not stay in {files.location}.")
            # From here on nothing is taken back: a write that timed out may still land.
            whole = True
            files.put(f"{place}/{layout.MANIFEST}", _manifest_file(manifest, seal))
        finally:
            if not whole:
                with suppress(StoreError):
                    files.delete_folder(place)
        with suppress(StoreError):
            files.delete(f"{place}/{layout.UPLOADING}")
        with suppress(StoreError):
            return catalog.settle(manifest)
        return True

    def _seal(self, manifest: Manifest) -> "Seal | None":
        if self._catalog.secret is None:
            return None
        from ray_ckpt.store.sealing import Seal

        return Seal(self._catalog.secret, manifest)


def _manifest_file(manifest: Manifest, seal: "Seal | None") -> bytes:
    return manifest_file.encode(manifest) if seal is None else seal.close()


class _Sender:
    def __init__(
        self,
        catalog: Catalog,
        manifest: Manifest,
        source: Folder,
        seal: "Seal | None",
        stall: float,
    ) -> None:
        self._catalog, self._manifest, self._source = catalog, manifest, source
        self._seal, self._stall = seal, stall
        self._files, self._place = catalog.files, f"{manifest.key}/{manifest.id}"
        self._waiting = deque(sorted(manifest.blobs, key=lambda blob: -blob.size))
        self._errors: list[Exception] = []
        self._stop = threading.Event()
        self._mutex = threading.Lock()
        self._progress = 0.0

    def run(self) -> bool:
        self._mark()
        self._progress = looked = time.monotonic()
        count = min(_STREAMS, self._files.streams, len(self._waiting))
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            while alive := [thread for thread in threads if thread.is_alive()]:
                alive[0].join(0.2)
                if self._errors:
                    break
                if time.monotonic() - self._progress > self._stall:
                    raise stalled(self._files.location, self._stall)
                if time.monotonic() - looked > _LOOK_SECONDS:
                    with suppress(StoreError):
                        self._mark()
                        if self._catalog.equals(self._manifest):
                            return False
                    looked = time.monotonic()
        finally:
            with self._mutex:
                self._stop.set()
            deadline = time.monotonic() + min(self._stall, 5)
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        if self._errors:
            raise self._errors[0]
        return True

    def _mark(self) -> None:
        self._files.put(f"{self._place}/{layout.UPLOADING}", str(time.time()).encode())

    def _work(self) -> None:
        try:
            while True:
                with self._mutex:
                    if not self._waiting or self._stop.is_set():
                        return
                    blob = self._waiting.popleft()
                retry(_ATTEMPTS, partial(self._write, blob), self._stop)
                self._progress = time.monotonic()
        except Exception as error:
            self._errors.append(error)

    def _write(self, blob: Blob) -> None:
        path = f"{self._place}/{layout.blob_file(blob.name)}"
        self._files.write(path, blob.size, self._pieces(blob))

    def _pieces(self, blob: Blob) -> Iterator[bytes]:
        """No file stays open across a request: a stuck one would keep a dropped draft's space."""
        for offset in range(0, blob.size, PIECE):
            with self._mutex:  # the source is closed once we have stopped
                if self._stop.is_set():
                    raise StoreError("The upload was stopped.")
                fd = self._source.open_blob(blob)
            try:
                piece = os.pread(fd, PIECE, offset)
            finally:
                os.close(fd)
            yield piece if self._seal is None else self._seal.protect(blob, offset, piece)
            self._progress = time.monotonic()
