"""What the lifecycle holds: a snapshot to read, a draft to write, an upload to wait for."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial

from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, NotCapturable, StoreError
from ray_ckpt.native import host
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import layout, limits, private
from ray_ckpt.store.files import within
from ray_ckpt.store.folder import Folder, Limbo

_READ_AHEAD = 1 << 20  # the kernel cuts longer advice short, at a size that depends on the disk


class Snapshot(ABC):
    manifest: Manifest
    tier: str  # "ram", "disk" or "store"

    @abstractmethod
    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        """See BlobSource."""

    @abstractmethod
    def prefetch(self) -> None:
        """Start to bring every blob to this node, and return at once."""

    @abstractmethod
    def discard(self) -> None:
        """A reader found damage: let no one read these bytes again. Never raises."""

    @abstractmethod
    def close(self) -> None:
        """End its use. Descriptors that fetch gave stay valid."""

    def check(self, blobs: Sequence[Blob]) -> None:
        """Read these blobs, and raise Damaged unless they match their checksums."""
        with closing(self.fetch(blobs)) as landed:
            for blob, fd in landed:
                try:
                    with private.translated(f"the blob {blob.name}"):
                        sums = host.checksum_file(fd, 0, blob.size, blob.chunk_size)
                finally:
                    os.close(fd)
                if sums != blob.checksums:
                    raise Damaged(f"The blob {blob.name} does not match its checksums.")

    def confirms_damage(self) -> bool:
        """Whether a second reading fails too. If not, the first went wrong in this node."""
        try:
            self.check(self.manifest.blobs)
        except (Damaged, NoRoom, StoreError) as error:
            return isinstance(error, Damaged)
        return False


class FolderSnapshot(Snapshot):
    """A whole snapshot in a folder of this node, read in place."""

    def __init__(
        self,
        manifest: Manifest,
        tier: str,
        folder: Folder,
        limbo: Limbo,
        on_damage: Callable[[], None],
    ) -> None:
        self.manifest, self.tier = manifest, tier
        self._folder, self._limbo, self._on_damage = folder, limbo, on_damage
        self._mutex = threading.Lock()
        self._stall: str | None = None

    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        for blob in blobs:
            with self._mutex, private.translated(self._folder.path):
                if self._folder.fd < 0:
                    raise StoreError("The snapshot was closed while it was being read.")
                fd = self._folder.open_blob(blob) if self.tier == "ram" else self._open(blob)
            yield blob, fd

    def _open(self, blob: Blob) -> int:
        """It may be a network mount. Readers take turns, so only the first waits out a stall."""
        if self._stall:
            raise StoreError(self._stall)
        opening = partial(self._folder.open_blob, blob)
        try:
            return within(limits.stall_seconds(), self._folder.path, opening)
        except StoreError as error:
            self._stall = str(error)
            raise

    def prefetch(self) -> None:
        if self.tier != "ram":
            threading.Thread(target=self._read_ahead, name="prefetch", daemon=True).start()

    def _read_ahead(self) -> None:
        """The disk would idle while CRIU works. GPU memory is read past the page cache, later."""
        blobs = [blob for blob in self.manifest.blobs if blob.kind != "device"]
        with suppress(CheckpointError, OSError), closing(self.fetch(blobs)) as opened:
            for blob, fd in opened:  # whoever reads a blob reports what is wrong with it
                try:
                    for at in range(0, blob.size, _READ_AHEAD):
                        os.posix_fadvise(fd, at, _READ_AHEAD, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)

    def discard(self) -> None:
        self._on_damage()

    def close(self) -> None:
        with self._mutex:
            self._folder.close()
        self._limbo.sweep()

    def __del__(self) -> None:
        self._folder.close()


class Upload:
    """Publishing, which may go on in the background."""

    def __init__(self, work: Callable[[], None], *, background: bool) -> None:
        self._error: Exception | None = None
        self._done = threading.Event()
        if background:
            threading.Thread(target=self._run, args=[work], name="upload", daemon=True).start()
        else:
            self._run(work)

    def wait(self) -> None:
        self._done.wait()
        if isinstance(self._error, StoreError):
            raise self._error
        if self._error is not None:
            raise StoreError(f"The snapshot was not stored. {self._error}") from self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
        finally:
            self._done.set()


class Draft(ABC):
    """A snapshot being written. If its writer dies, the next user of the place removes it."""

    def __init__(self, key: str, snapshot_id: str, tier: str, folder: Folder, limbo: Limbo) -> None:
        self.key, self.id = key, snapshot_id
        self.scratch = os.path.join(folder.path, "scratch")
        self._tier, self._folder, self._limbo = tier, folder, limbo
        self._manifest: Manifest | None = None
        self._upload: Upload | None = None
        try:
            os.mkdir(self.scratch, 0o700)
        except OSError:
            self._drop()
            raise

    def create(self, name: str) -> int:
        """See BlobSink."""
        with private.translated(self._folder.path):
            return private.create(layout.blob_file(name), self._folder.fd)

    def finish(self, manifest: Manifest) -> Snapshot:
        """The draft as a snapshot that only we can see."""
        import shutil

        if (manifest.key, manifest.id) != (self.key, self.id):
            raise ValueError("The manifest must carry the draft's key and id.")
        try:
            manifest_file.decode(manifest_file.encode(manifest))
        except (Damaged, UnicodeError) as error:
            raise NotCapturable(f"No one could read this snapshot back: {error}.") from None
        shutil.rmtree(self.scratch, ignore_errors=True)
        with private.translated(self._folder.path):
            for blob in manifest.blobs:
                os.close(self._folder.open_blob(blob))
            listed = {layout.blob_file(blob.name) for blob in manifest.blobs}
            for name in os.listdir(self._folder.path):
                if name.endswith(".blob") and name not in listed:
                    self._folder.unlink(name)
            folder = Folder(self._folder.path)
        self._manifest = manifest
        return FolderSnapshot(manifest, self._tier, folder, self._limbo, self.abort)

    def publish(self) -> Upload:
        """Offer the snapshot to everyone, unless the store has one that can stand in for it."""
        if self._upload is None:
            if self._manifest is None:
                raise StoreError("Only a finished draft can be published.")
            self._upload = self._publish(self._manifest)
        return self._upload

    def abort(self) -> None:
        """Does nothing after publish."""
        if self._upload is None:
            self._manifest = None
            self._drop()

    @abstractmethod
    def _publish(self, manifest: Manifest) -> Upload: ...

    def _drop(self) -> None:
        if self._folder.fd >= 0:
            self._folder.close()
            try:
                self._limbo.take(self._folder.path)
            except OSError:
                self._limbo.sweep()
