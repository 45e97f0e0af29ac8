"""What S3 needs beyond fsspec: tighter retries, a faster download, and unfinished uploads.

s3fs moves every byte through one event loop and copies it twice. So ranges are read from presigned
URLs, by plain threads into one small buffer each. Whatever that cannot do is left to s3fs.
"""

import base64
import hashlib
import http.client
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from ray_ckpt.errors import StoreError
from ray_ckpt.store.files import PIECE
from ray_ckpt.store.location import Location
from ray_ckpt.store.remote_files import RemoteFiles

_URL_SECONDS = 900


class _Line:
    """One thread's connection and buffer."""

    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self.connection = connection
        self.buffer = memoryview(bytearray(PIECE))

    def __del__(self) -> None:
        self.connection.close()


class S3Files(RemoteFiles):
    span = 64 * PIECE

    def __init__(self, location: Location, options: Mapping[str, Any], stall: float) -> None:
        # Left alone, botocore's retries multiply with s3fs's, and a dead store takes minutes.
        self._timeout = stall / 2
        config = {
            "connect_timeout": min(stall / 4, 3),
            "read_timeout": self._timeout,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 32,
            "signature_version": "s3v4",
            **(options.get("config_kwargs") or {}),
        }
        super().__init__(location, {**options, "config_kwargs": config}, stall)
        self.fs.retries = 1
        # One connection to AWS carries about 90 MB/s.
        self.streams = min(max(4 * len(os.sched_getaffinity(0)), 8), 48)
        self._direct = not (
            self.fs.requester_pays
            or "verify" in self.fs.client_kwargs
            or {"proxies", "client_cert"} & config.keys()
        )
        self._mutex = threading.Lock()
        self._urls: dict[str, tuple[float, SplitResult]] = {}
        self._tls: ssl.SSLContext | None = None
        self._local = threading.local()

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        with self.errors():
            opened = self._get(path, start, end) if self._direct else None
        if opened is None:
            yield from super().pieces(path, start, end)
            return
        line, response = opened
        try:
            with self.errors():
                for offset in range(start, end, PIECE):
                    piece = line.buffer[: min(PIECE, end - offset)]
                    if response.readinto(piece) != len(piece):
                        raise ConnectionError("the answer was cut short")
                    yield piece
        finally:
            if not response.isclosed():
                response.close()
                line.connection.close()

    def put(self, path: str, data: bytes) -> None:
        # Without a digest, some servers keep an empty object from a request that was cut off.
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        self.request(lambda: self.fs.pipe_file(self.path(path), data, ContentMD5=md5))

    def delete_folder(self, folder: str) -> None:
        # The parts of a dead writer's uploads are paid for, and show in no listing of objects.
        bucket, prefix, _ = self.fs.split_path(self.path(folder))
        with suppress(StoreError, FileNotFoundError):  # this takes a permission of its own
            answer = self.request(
                lambda: self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            )
            for upload in answer.get("Uploads", []):
                if upload["Key"].startswith(f"{prefix}/"):
                    self._abort(bucket, upload)
        super().delete_folder(folder)

    def _abort(self, bucket: str, upload: Mapping[str, str]) -> None:
        with suppress(FileNotFoundError):
            self.request(lambda: self.fs.abort_mpu(bucket, upload["Key"], upload["UploadId"]))

    def _get(
        self, path: str, start: int, end: int
    ) -> tuple[_Line, http.client.HTTPResponse] | None:
        url = self._sign(path)
        if not self._direct:
            return None
        line: _Line = getattr(self._local, "line", None) or _Line(self._connect(url))
        self._local.line = line
        try:
            wanted = {"Range": f"bytes={start}-{end - 1}"}
            line.connection.request("GET", f"{url.path}?{url.query}".rstrip("?"), headers=wanted)
            response = line.connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            line.connection.close()
            if not isinstance(error, ssl.SSLCertVerificationError):
                raise
            self._direct = False  # botocore knows certificates that the system does not
            return None
        if response.status == 206 and response.length == end - start:
            return line, response
        response.close()
        line.connection.close()
        if response.status >= 500 or response.status == 429:
            raise ConnectionError(f"it answered {response.status} {response.reason}")
        with self._mutex:
            self._urls.pop(path, None)
        if response.status not in (206, 404, 416):  # another region, or a policy against such URLs
            self._direct = False
        return None

    def _sign(self, path: str) -> SplitResult:
        with self._mutex:
            signed, url = self._urls.get(path, (0.0, None))
            # Temporary credentials may end long before the URL does.
            if url is None or time.monotonic() - signed > 60:
                url = urlsplit(self.fs.url(self.path(path), expires=_URL_SECONDS))
                self._urls[path] = time.monotonic(), url
                proxy = urllib.request.getproxies().get(url.scheme)
                if proxy and not urllib.request.proxy_bypass(url.netloc):
                    self._direct = False
            return url

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        if url.scheme == "http":
            return http.client.HTTPConnection(url.netloc, timeout=self._timeout)
        with self._mutex:
            if self._tls is None:
                self._tls = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
        return http.client.HTTPSConnection(url.netloc, timeout=self._timeout, context=self._tls)
