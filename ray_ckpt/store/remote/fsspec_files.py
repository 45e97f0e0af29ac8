"""The file operations of a store behind fsspec, whose errors are all translated to ours here."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from ray_ckpt.errors import CheckpointError, ConfigError, StoreError
from ray_ckpt.store.files import FileInfo, Files, T, Transient, retry, within
from ray_ckpt.store.location import Location, hide_secrets
from ray_ckpt.store.pieces import PIECE

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PERMISSIONS = {
    "s3": "s3:ListBucket and s3:GetObject, and to capture s3:PutObject and s3:DeleteObject",
    "gcs": "storage.objects.list and .get, and to capture .create and .delete",
}
_THROTTLED = {429, 503}
_TIME_FIELDS = ("LastModified", "mtime", "updated", "last_modified", "created")
# The smallest part of an upload, and the most parts. S3 needs parts of at least 5 MiB, and at most
# 10,000 of them.
_PART = 8 * PIECE
_PARTS = 9000
_BUFFER = 8 * PIECE  # The largest request, since fsspec keeps a whole response in memory.


class RemoteFiles(Files):
    span = _BUFFER

    def __init__(
        self, location: Location, options: Mapping[str, Any], stall_seconds: float
    ) -> None:
        self.location = location
        self._stall_seconds = stall_seconds
        # A cached listing would hide what other nodes publish, and a cached file system object
        # would keep using its first credentials.
        self._options = {**options, "use_listings_cache": False, "skip_instance_cache": True}
        self._service = _EXTRAS.get(location.url.partition("://")[0])
        self._request_size = PIECE
        self._prepare_requests()
        self._buffers = threading.Semaphore(self.streams)

    def _prepare_requests(self) -> None:
        """Set `_root` and `streams`."""
        self._fs, self._root = self._open_file_system()
        # Only fsspec's asynchronous file systems promise to work from several threads.
        self.streams = 16 if self._fs.async_impl else 1

    @property
    def fs(self) -> Any:
        return self._fs

    def _open_file_system(self) -> tuple[Any, str]:
        """Return fsspec's file system, and the store's path in it."""
        import fsspec

        location = self.location
        try:
            fs, root = fsspec.core.url_to_fs(location.url, **self._options)
        except ImportError as error:
            fix = f"Run pip install 'ray-ckpt[{self._service}]'" if self._service else str(error)
            raise StoreError(f"The store {location} needs another package.", fix=fix) from error
        except (TypeError, ValueError, KeyError) as error:
            raise ConfigError(
                f"Cannot open the store {location}: {hide_secrets(str(error))}.",
                fix=lambda front_end: f"Check the URL and {front_end.spell('storage_options')}.",
            ) from error
        except Exception as error:
            raise self._translate(error) from error
        return fs, root.rstrip("/")

    def path(self, relative: str) -> str:
        return f"{self._root}/{relative}" if relative else self._root

    def names(self, folder: str) -> list[str]:
        return list(self._list(folder))

    def listing(self, folder: str) -> dict[str, FileInfo]:
        return {
            name: FileInfo(entry.get("size") or 0, _modified(entry))
            for name, entry in self._list(folder).items()
            if entry.get("type") != "directory"
        }

    def read(self, path: str, start: int, end: int) -> bytes:
        return self.request(lambda: self._range(path, start, end))

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        while start < end:
            with self._buffers:
                size = min(self._request_size, end - start)
                began = time.monotonic()
                with self.errors():
                    get = partial(self._range, path, start, start + size)
                    data = memoryview(self.outwait_throttling(get))
                # Progress shows only when a response is complete. So on a slow link, ask for no
                # more than arrives in a quarter of the time limit.
                in_time = int(size * self._stall_seconds / 4 / max(time.monotonic() - began, 1e-6))
                self._request_size = min(max(in_time // PIECE * PIECE, PIECE), _BUFFER)
                for offset in range(0, size, PIECE):
                    yield data[offset : offset + PIECE]
            start += size

    def put(self, path: str, data: bytes) -> None:
        self.request(lambda: self.fs.pipe_file(self._prepare(path), data))

    def write(self, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        part = max(_PART, -(-size // (_PARTS * PIECE)) * PIECE)
        with self.errors():
            file = self.fs.open(self._prepare(path), "wb", block_size=part)
            try:
                for piece in pieces:
                    file.write(piece)
                file.close()
            except BaseException:
                # Closing, even by the garbage collector, would commit the part written so far.
                with suppress(Exception):
                    file.closed = True
                with suppress(Exception):
                    file.discard()
                raise

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.request(lambda: self.fs.rm_file(self.path(path)))

    def delete_folder(self, folder: str) -> None:
        for name in self.listing(folder):
            self.delete(f"{folder}/{name}")
        for empty in (folder, folder.partition("/")[0]):
            with suppress(StoreError, FileNotFoundError):
                if not self.fs.async_impl and not self.names(empty):
                    with self.errors():
                        self.fs.rmdir(self.path(empty))

    def request(self, work: Callable[[], T]) -> T:
        """Make one small request, with retries and a time limit."""

        def attempt() -> T:
            with self.errors():
                return self.outwait_throttling(work)

        stop = threading.Event()
        try:
            return within(self._stall_seconds, self.location, lambda: retry(3, attempt, stop))
        finally:
            stop.set()

    def outwait_throttling(self, work: Callable[[], T]) -> T:
        """Repeat a request while the store answers "too many requests", for most of the time limit.

        When many replicas start together they all read one prefix, and S3 takes seconds to adapt.
        """
        deadline = time.monotonic() + 0.75 * self._stall_seconds
        pause = 0.1
        while True:
            try:
                return work()
            except Exception as error:
                if not _statuses(error) & _THROTTLED or time.monotonic() + pause > deadline:
                    raise
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, 1.0)

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, CheckpointError):
            raise
        except Exception as error:
            raise self._translate(error) from error

    def _translate(self, error: Exception) -> StoreError:
        kind = type(error).__name__
        problem = " ".join(f"{kind}: {hide_secrets(str(error))}".split()).rstrip(": .")
        statuses = _statuses(error)
        if isinstance(error, PermissionError) or "Credential" in kind or statuses & {401, 403}:
            needs = f", which need {_PERMISSIONS[self._service]}" if self._service else ""
            return StoreError(
                f"The store {self.location} refused access ({problem}).",
                fix=lambda front_end: (
                    f"Check the credentials{needs}; for a read-only store use "
                    f"{front_end.spell('mode', 'restore')}."
                ),
            )
        if statuses & _THROTTLED:
            return StoreError(
                f"The store {self.location} stays overloaded ({problem}).",
                fix="Check that it is up, or raise RAY_CKPT_STORE_TIMEOUT to wait longer.",
            )
        if isinstance(error, NotImplementedError) or statuses & {405, 501}:
            return StoreError(
                f"The store {self.location} is read-only.",
                fix=lambda front_end: f"Use {front_end.spell('mode', 'restore')}.",
            )
        return Transient(
            f"Cannot use the store {self.location} ({problem}).",
            fix=lambda front_end: (
                f"Check that it is up, and its URL and {front_end.spell('storage_options')}."
            ),
        )

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        path = self.path(folder)
        try:
            entries = self.request(lambda: self.fs.ls(f"{path}/", detail=True))
        except FileNotFoundError:  # Object stores have no empty folders.
            return {}
        named = ((entry["name"].rstrip("/"), entry) for entry in entries)
        return {name.rpartition("/")[2]: entry for name, entry in named if name != path}

    def _range(self, path: str, start: int, end: int) -> bytes:
        try:
            data: bytes = self.fs.cat_file(self.path(path), start=start, end=end)
        except Exception as error:
            if 416 in _statuses(error):  # The file ends before the range begins.
                return b""
            raise
        if len(data) > end - start:
            raise StoreError(
                f"The store {self.location} ignores requests for byte ranges.",
                fix="Use a server that supports them.",
            )
        return data

    def _prepare(self, path: str) -> str:
        """Make a file's parent folders where they are needed, and return its full path."""
        # Object stores need no folders, and their makedirs would create a mistyped bucket.
        if not self.fs.async_impl:
            self.fs.makedirs(self.path(path.rpartition("/")[0]), exist_ok=True)
        return self.path(path)


def _statuses(error: BaseException) -> set[int]:
    """Find an error's HTTP status, wherever aiohttp, gcsfs or botocore put it."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):
        return {403}  # gcsfs drops the status, and keeps only the word.
    response = getattr(error.__cause__, "response", None)
    details = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    own = getattr(error, "status", None) or getattr(error, "code", None)
    return {status for status in (own, details.get("HTTPStatusCode")) if isinstance(status, int)}


def _modified(entry: Mapping[str, Any]) -> float | None:
    for value in map(entry.get, _TIME_FIELDS):
        if isinstance(value, str):
            with suppress(ValueError):
                value = datetime.fromisoformat(value)
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return None
