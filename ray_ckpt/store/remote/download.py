"""Downloads a snapshot into the node cache, or into temporary files if the cache is full."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, StoreError
from ray_ckpt.native import bulk
from ray_ckpt.node import disk, libc, memory, private
from ray_ckpt.sizes import show_size
from ray_ckpt.snapshot.blobs import SHARD_SIZE, Extents
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkFile, in_one_file
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout
from ray_ckpt.store.cache.node_cache import Cache, DownloadTarget
from ray_ckpt.store.cache.sharing import CachedChunks
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.files import closed_while_reading
from ray_ckpt.store.folder import FIRST_BLOB, Folder
from ray_ckpt.store.progress import Meter
from ray_ckpt.store.remote.pipeline import Pipeline
from ray_ckpt.store.remote.reader import StoreReader
from ray_ckpt.store.snapshot import Snapshot

_POLL_SECONDS = 0.01
_HEARTBEAT_SECONDS = 0.1
_USE_SECONDS = 60
# A blob's file is prepared before its download and checked after it, so it takes several blobs at
# once to keep many connections busy.
_STREAMS_PER_BLOB = 6
# A restore needs the blobs in this order. CRIU starts once it has the first two kinds.
_ORDER = ("image", "files", "pages", "device")


class Download(Snapshot):
    """A snapshot in the store, whose blobs are downloaded as they are asked for."""

    tier = "store"

    def __init__(
        self, record: Record, catalog: Catalog, cache: Cache | None, stall_seconds: float
    ) -> None:
        self.manifest = record.manifest
        self._record = record
        self._catalog = catalog
        self._cache = cache
        self._stall_seconds = stall_seconds
        self._reader = StoreReader(record, catalog, stall_seconds)
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._pipeline: Pipeline | None = None
        self._entry: DownloadTarget | None = None
        self._cached_chunks: CachedChunks | None = None
        self._last_heartbeat = 0.0
        self._reused_cached_blobs = False
        self._filler: Pipeline | None = None
        self._meter: Meter | None = None
        self._counted: set[str] = set()  # the blobs that `_count_once` has seen
        self._blobs = {blob.name: blob for blob in self.manifest.blobs}
        self._unfetched = set(self._blobs)

    def fetch_extents(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, Extents], None, None]:
        with self._reading_store(), private.translated("the node cache"):
            yield from self._start().run(blobs)

    def chunks(self) -> BlobChunks:
        with self._reading_store():
            return self._reader.chunks()

    def head_start(self) -> None:
        threading.Thread(target=self._fill_without_evicting, name="prefetch", daemon=True).start()

    def prefetch(self) -> None:
        threading.Thread(target=self._fill_cache, name="prefetch", daemon=True).start()

    def destination(self) -> str | None:
        """Reserve space in the cache and return the tier's name, or None if it is full."""
        self._start()
        return None if self._entry is None else self._entry.tier.name

    def confirms_damage(self) -> bool:
        if self._reused_cached_blobs:
            # The damage may be in the node cache, and `discard` will delete only the cached copy.
            return True
        self._reader.ranges.close()
        with closing(Download(self._record, self._catalog, None, self._stall_seconds)) as uncached:
            confirmed = Snapshot.confirms_damage(uncached)
        if not confirmed and self._cache is not None:
            with suppress(CheckpointError):
                self._cache.forget_damaged(self.manifest.key, self.manifest.id)
        return confirmed

    def discard(self) -> None:
        with suppress(CheckpointError):
            if self._cache is not None:
                self._cache.forget_damaged(self.manifest.key, self.manifest.id)
            # The damage may be in blobs cached earlier, so keep the store's copy for a retry.
            if not self._reused_cached_blobs:
                self._catalog.discard_damaged(self._record.folder)

    def close(self) -> None:
        self._closed.set()
        self._reader.ranges.close()
        with self._mutex:
            entry, self._entry = self._entry, None
        if self._meter is not None:
            self._meter.close()
        for pipeline in filter(None, (self._filler, self._pipeline)):
            pipeline.join(2)
        if entry is not None:
            if self._pipeline is None:
                # Nobody wanted what the head start downloaded, so have it evicted first.
                with suppress(OSError):
                    os.utime(entry.folder.fd, (0, 0))
            entry.folder.close()
            entry.tier.temp.sweep()

    @contextmanager
    def _reading_store(self) -> Iterator[None]:
        """Report a missing file as damage only if the store still lists the snapshot."""
        try:
            yield
        except Damaged:
            if not self._catalog.is_listed(self._record.folder):
                raise StoreError(
                    f"Snapshot {self._record.folder} was removed while it was being read."
                ) from None
            self._reused_cached_blobs = False
            raise

    def _start(self) -> Pipeline:
        """Reserve space in the node cache and set up the download, on the first call."""
        with self._mutex:
            self._check_open()
            if self._pipeline is None:
                if self._cache and self._entry is None:
                    self._open_entry(self._cache, may_evict=True)
                self._pipeline = self._new_pipeline()
                threading.Thread(target=self._mark_used, name="download", daemon=True).start()
            return self._pipeline

    def _open_entry(self, cache: Cache, may_evict: bool) -> None:
        chunks = self.chunks()
        self._cached_chunks = cached = cache.find_chunks(chunks.map)
        self._entry = cache.open_for_download(self._record, chunks, cached, may_evict=may_evict)
        if self._entry is not None:
            names = (layout.blob_file(file.name) for file in self._entry.chunks.files)
            self._reused_cached_blobs = any(map(self._entry.folder.has, names))
            # It has its own budget, or readers that wait for a blob would slow the download. That
            # budget is larger, since the cache has reserved the space anyway.
            self._filler = self._new_pipeline(spare_blobs=2)

    def _new_pipeline(self, spare_blobs: int = 0) -> Pipeline:
        if self._meter is None:
            doing = f"Downloading snapshot {self.manifest.key[:12]}"
            self._meter = Meter(doing, self.manifest.size)
            self._reader.ranges.on_progress = self._count
        blobs = max(self._catalog.files.streams // _STREAMS_PER_BLOB, 2) + spare_blobs
        return Pipeline(self._fetch_blob, min(blobs * SHARD_SIZE, memory.ram_headroom() // 4))

    def _fill_without_evicting(self) -> None:
        """Download until the snapshot is closed, or until `prefetch` or a reader takes over."""
        with suppress(CheckpointError, OSError):
            with self._mutex:
                self._check_open()
                if self._cache and self._pipeline is None:
                    self._open_entry(self._cache, may_evict=False)
            self._fill(until=lambda: self._pipeline is not None)

    def _fill_cache(self) -> None:
        with suppress(CheckpointError, OSError):
            self._start()
            self._fill(until=lambda: False)

    def _fill(self, until: Callable[[], bool]) -> None:
        """Download blobs into the cache entry, if there is one.

        The callers ignore errors. The restore reports them when it fetches the blob again.
        """
        if self._filler is not None:
            blobs = sorted(self.manifest.blobs, key=lambda blob: _ORDER.index(blob.kind))
            with self._reading_store(), closing(self._filler.run(blobs)) as fetched:
                for _, extents in fetched:
                    extents.close()
                    if until():
                        break

    def _fetch_blob(self, blob: Blob) -> Extents:
        extents = self._make_local(blob)
        self._count_once(blob, 0)
        self._unfetched.discard(blob.name)
        if self._meter is not None and not self._unfetched:
            self._meter.close()
        return extents

    def _make_local(self, blob: Blob) -> Extents:
        with self._mutex:
            self._check_open()
            entry = self._entry
            folder = entry and entry.folder.clone()
        if entry and folder:
            # If the cache is full or was deleted, fall back to a temporary file.
            with suppress(OSError), closing(folder):
                chunks = entry.chunks.of(blob)
                files = {chunk.file.name: chunk.file for chunk in chunks}
                if len(files) > 1 and blob.name in files:
                    # Download its own file before waiting for those of other blobs.
                    os.close(self._open(entry.chunks, files[blob.name], folder))
                return Extents.of(chunks, lambda file: self._open(entry.chunks, file, folder))
        chunks = in_one_file(blob.name, (chunk[:2] for chunk in self.chunks().of(blob)))
        fd = self._download_into(blob, chunks, chunks[0].file, _unnamed_file(blob), lambda: None)
        return Extents.whole(fd, blob.size)

    def _open(self, places: BlobChunks, file: ChunkFile, folder: Folder) -> int:
        """Open one file of a cache entry.

        A file with a blob's name has those of its chunks that no other entry or earlier blob has,
        and must be downloaded. Any other file is a hard link that was made with the entry.
        """
        if blob := self._blobs.get(file.name):
            return self._fetch_through_cache(blob, places.of(blob), file, folder)
        try:
            return folder.open_blob(file)
        except Damaged:
            raise FileNotFoundError(file.name) from None

    def _fetch_through_cache(
        self, blob: Blob, chunks: list[Chunk], file: ChunkFile, folder: Folder
    ) -> int:
        """Open a blob's file in the cache. If it is missing, one process downloads it for all."""
        name = layout.blob_file(blob.name)
        byte = FIRST_BLOB + self.manifest.blobs.index(blob)
        heartbeat, seen_at = 0, time.monotonic()
        was_missing = not folder.has(name)
        while not folder.has(name) and not folder.try_lock(byte):
            # Another process is downloading the blob. Take over if its heartbeat stops.
            if (latest := os.fstat(folder.fd).st_mtime_ns) != heartbeat:
                heartbeat, seen_at = latest, time.monotonic()
            elif time.monotonic() - seen_at > self._stall_seconds / 2:
                break
            self._closed.wait(_POLL_SECONDS)
            self._check_open()
        if folder.has(name):
            if was_missing and self._count_once(blob, file.size):
                self._count(file.size)  # Another process has downloaded it meanwhile.
            try:
                return folder.open_blob(file)
            except Damaged:
                folder.unlink(name)
        for leftover in os.listdir(f"/proc/self/fd/{folder.fd}"):
            if leftover.startswith(f"{name}."):
                folder.unlink(leftover)
        part = f"{name}.{os.urandom(6).hex()}.part"

        def commit() -> None:
            # Another process may have taken over, and deleted our file.
            with suppress(FileNotFoundError):
                os.rename(part, name, src_dir_fd=folder.fd, dst_dir_fd=folder.fd)

        try:
            return self._download_into(blob, chunks, file, private.create(part, folder.fd), commit)
        finally:
            folder.unlink(part)

    def _download_into(
        self, blob: Blob, chunks: list[Chunk], file: ChunkFile, fd: int, on_done: Callable[[], None]
    ) -> int:
        """Download into `fd`, close it, and return a read-only descriptor of the same file."""
        try:
            bulk.make_huge(fd, file.size)
            # A chunk that recurs in the blob has one place, and is downloaded once.
            indices = {chunk: index for index, chunk in enumerate(chunks) if chunk.file == file}
            wanted = {index: chunk for chunk, index in indices.items()}
            if blob.shared and self._cached_chunks:
                copied = self._cached_chunks.copy(blob.kind, wanted.values(), fd, self._heartbeat)
                wanted = {index: chunk for index, chunk in wanted.items() if chunk not in copied}
            self._count_once(blob, sum(chunk.size for chunk in wanted.values()))
            self._reader.copy(blob, {index: chunk.offset for index, chunk in wanted.items()}, fd)
            on_done()
            return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        finally:
            os.close(fd)

    def _count_once(self, blob: Blob, to_download: int) -> bool:
        """Tell the meter how much of a blob needs a download. Returns False if it knew already."""
        with self._mutex:
            if blob.name in self._counted or self._meter is None:
                return False
            self._counted.add(blob.name)
            self._meter.skip(blob.size - to_download)
            return True

    def _count(self, size: int) -> None:
        if self._meter is not None:
            self._meter.add(size)
        self._heartbeat()

    def _heartbeat(self) -> None:
        """Update the entry's mtime, which tells waiting processes that the download is alive."""
        if (now := time.monotonic()) - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            with self._mutex, suppress(OSError):
                if self._entry is not None:
                    os.utime(self._entry.folder.fd)

    def _mark_used(self) -> None:
        """Tell the store once a minute that the download is still going.

        gc counts a retired snapshot's grace period from the last write to its folder, so this keeps
        the blobs for a slow download.
        """
        seen = 0.0
        while not self._closed.wait(_USE_SECONDS):
            if seen != self._last_heartbeat:
                seen = self._last_heartbeat
                with suppress(StoreError):
                    if self._catalog.files.names(self._record.folder):
                        self._catalog.mark_used(self._record.folder)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise closed_while_reading()


def _unnamed_file(blob: Blob) -> int:
    """Create an anonymous file for a blob: in RAM, or on disk if RAM is short."""
    headroom = memory.ram_headroom()
    if blob.size > min(SHARD_SIZE, headroom // 8):
        for folder in (settings.cache_dir(), os.environ.get("TMPDIR") or "/tmp"):
            with suppress(OSError):
                if not disk.is_ram(folder) and disk.free_space(folder) > 2 * blob.size:
                    with tempfile.TemporaryFile(dir=folder) as file:
                        return os.dup(file.fileno())
    if blob.size > headroom // 3:
        raise NoRoom(
            f"Neither RAM nor the cache has space for {show_size(blob.size)} of the snapshot.",
            fix="Raise the memory limit, or set RAY_CKPT_CACHE_DIR to a larger disk.",
        )
    return libc.memfd_create(blob.name)
