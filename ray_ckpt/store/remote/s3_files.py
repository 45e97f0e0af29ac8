"""What S3 needs beyond fsspec: fewer retries, faster downloads, and cleanup of broken uploads."""

import base64
import hashlib
import importlib.util
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ray_ckpt.errors import StoreError
from ray_ckpt.store.files import T
from ray_ckpt.store.location import Location
from ray_ckpt.store.pieces import PIECE
from ray_ckpt.store.remote.fsspec_files import RemoteFiles
from ray_ckpt.store.remote.head_request import HeadRequest
from ray_ckpt.store.remote.s3_presigned import PresignedReader
from ray_ckpt.store.remote.s3_signer import find_signer

# The name of an S3 Express directory bucket, or of its access point, ends in one of these.
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")
# s3fs takes such a bucket and prefix as they are written. It parses others, such as an ARN.
_PLAIN_PATH = re.compile(r"[\w.=-]+(/[\w.=-]+)*")


class S3Files(RemoteFiles):
    """Where a KeySigner can sign, s3fs is loaded only by the first request that needs it.

    A restore then makes no such request, unless the server refuses a presigned one.
    """

    span = 64 * PIECE

    def __init__(
        self, location: Location, options: Mapping[str, Any], stall_seconds: float
    ) -> None:
        self._root = location.url.partition("://")[2]
        bucket = self._root.partition("/")[0]
        can_defer_client = _PLAIN_PATH.fullmatch(self._root) and importlib.util.find_spec("s3fs")
        self._signer = find_signer(bucket, options) if can_defer_client else None
        self._loading = threading.Lock()
        self._is_directory_bucket = bucket.endswith(_DIRECTORY_BUCKET)
        # By default, botocore's retries multiply with s3fs's, and a dead store takes minutes.
        config = {
            "connect_timeout": min(stall_seconds / 4, 3),
            "read_timeout": stall_seconds / 2,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 32,
            **(options.get("config_kwargs") or {}),
        }
        if not self._is_directory_bucket:  # A directory bucket uses another kind of signature.
            config.setdefault("signature_version", "s3v4")
        # EKS and ECS set AWS_REGION, but botocore reads only AWS_DEFAULT_REGION.
        if os.environ.get("AWS_REGION") and not os.environ.get("AWS_DEFAULT_REGION"):
            config.setdefault("region_name", os.environ["AWS_REGION"])
        super().__init__(location, {**options, "config_kwargs": config}, stall_seconds)
        self._reader = PresignedReader(lambda: self.fs, self._signer, location, stall_seconds / 2)

    def _prepare_requests(self) -> None:
        # One connection to AWS carries about 90 MB/s.
        self.streams = min(max(4 * len(os.sched_getaffinity(0)), 8), 48)
        self._fs = None
        if not self._signer:
            self._fs, self._root = self._open_file_system()

    @property
    def fs(self) -> Any:
        with self._loading:
            self._fs = self._fs or self._open_file_system()[0]
            return self._fs

    def _open_file_system(self) -> tuple[Any, str]:
        fs, root = super()._open_file_system()
        fs.retries = 1
        # s3fs sends each part of an upload through call_s3. Wrap it, so that throttling repeats one
        # part and not the whole upload.
        call = fs.call_s3
        fs.call_s3 = lambda *a, **k: self.outwait_throttling(partial(call, *a, **k))
        return fs, root

    def request(self, work: Callable[[], T]) -> T:
        _ = self.fs  # Load it first, so that its import does not count towards the time limit.
        return super().request(work)

    def names(self, folder: str) -> list[str]:
        found = self._without_client(partial(self._reader.names, self.path(folder)))
        return super().names(folder) if found is None else found

    def read(self, path: str, start: int, end: int) -> bytes:
        found = self._without_client(partial(self._reader.read, self.path(path), start, end))
        return super().read(path, start, end) if found is None else found

    def _without_client(self, work: Callable[[], T | None]) -> T | None:
        """Make a presigned request if s3fs is not loaded. None means that s3fs must make it."""
        return super().request(work) if self._fs is None else None

    def connect(self) -> None:
        self.request(self.fs.connect)

    def head_request(self, path: str) -> HeadRequest | None:
        return super().request(partial(self._reader.head_request, self.path(path)))

    def url(self, path: str) -> str | None:
        with self.errors():
            return self._reader.url(self.path(path))

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        with self.errors():
            body = self.outwait_throttling(partial(self._reader.get, self.path(path), start, end))
            yield from super().pieces(path, start, end) if body is None else body

    def put(self, path: str, data: bytes) -> None:
        # Without a digest, some servers keep an empty object from a request that was cut off.
        if self._is_directory_bucket:  # A directory bucket refuses MD5.
            header, digest = "ChecksumCRC32", zlib.crc32(data).to_bytes(4)
        else:
            header, digest = "ContentMD5", hashlib.md5(data, usedforsecurity=False).digest()
        check = {header: base64.b64encode(digest).decode()}
        self.request(lambda: self.fs.pipe_file(self.path(path), data, **check))

    def delete_unfinished(self, path: str) -> None:
        # A directory bucket takes only prefixes that end in a slash.
        folder = f"{path.rpartition('/')[0]}/"
        self._abort_uploads(folder if self._is_directory_bucket else path, path)

    def delete_folder(self, folder: str) -> None:
        self._abort_uploads(f"{folder}/", f"{folder}/")
        super().delete_folder(folder)

    def _abort_uploads(self, listed: str, prefix: str) -> None:
        """List the unfinished multipart uploads under `listed`, and abort those under `prefix`.

        They are billed, and do not appear in listings of objects.
        """
        bucket, root, _ = self.fs.split_path(self.path(""))
        above = f"{root}/" if root else ""
        request = partial(self.fs.call_s3, "list_multipart_uploads", Bucket=bucket)
        with suppress(StoreError, FileNotFoundError):  # This needs a permission that we may lack.
            for upload in self.request(lambda: request(Prefix=above + listed)).get("Uploads", []):
                # Some servers also list uploads outside the prefix.
                if upload["Key"].startswith(above + prefix):
                    self._abort(bucket, upload)

    def _abort(self, bucket: str, upload: Mapping[str, str]) -> None:
        with suppress(FileNotFoundError):
            self.request(lambda: self.fs.abort_mpu(bucket, upload["Key"], upload["UploadId"]))
