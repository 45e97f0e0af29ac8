"""Reads from S3 through presigned URLs, with one connection for each thread.

This is faster than s3fs, which moves every byte through one event loop and copies it twice.
"""

import http.client
import logging
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit
from xml.etree import ElementTree

from ray_ckpt.store.location import Location
from ray_ckpt.store.remote.head_request import HeadRequest
from ray_ckpt.store.remote.http_streams import Streams, range_header
from ray_ckpt.store.remote.s3_signer import KeySigner

log = logging.getLogger("ray_ckpt")

_URL_SECONDS = 900
_HEAD_SECONDS = 7 * 86400  # This is the longest validity that S3 allows.


class _Unavailable(ConnectionError):
    def __init__(self, response: http.client.HTTPResponse) -> None:
        super().__init__(f"it answered {response.status} {response.reason}")
        self.status = response.status


class PresignedReader:
    """`load_fs` returns the store's s3fs, which signs the URLs unless there is a `key_signer`."""

    def __init__(
        self,
        load_fs: Callable[[], Any],
        key_signer: KeySigner | None,
        location: Location,
        timeout: float,
    ) -> None:
        self._load_fs = load_fs
        self._key_signer = key_signer
        self._signer: Any = key_signer or load_fs()
        self._location = location
        self._timeout = timeout
        self._usable = True
        self._asked_for_region = False
        self._mutex = threading.RLock()
        self._urls: dict[str, tuple[float, SplitResult]] = {}
        self._streams = Streams(timeout)

    def url(self, path: str) -> str | None:
        """Return the file's presigned URL, or None if only s3fs can read it."""
        with self._mutex:
            url = self._sign(path)
        return url.geturl() if url else None

    def get(self, path: str, start: int, end: int) -> Iterator[memoryview] | None:
        """Return the range's pieces, or None if the caller must use s3fs instead.

        None is also the result for a missing or short file, so that s3fs reports the error.
        """
        with self._mutex:
            signer = self._signer
            url = self._sign(path)
        if url is None:
            return None
        stream = self._streams.of_this_thread(url)
        try:
            response = stream.get(url, range_header(start, end))
        except ssl.SSLCertVerificationError:
            self._fall_back_to_s3fs(
                "its certificate is not one that the system or AWS_CA_BUNDLE trusts"
            )
            return None
        if response.status == 206 and response.length == end - start:
            return stream.pieces(response, end - start)
        response.close()
        stream.connection.close()
        if response.status >= 500 or response.status == 429:
            raise _Unavailable(response)
        if response.status in (206, 404, 416):
            return None
        if self._use_region_of_bucket(path, url) is not signer:
            return self.get(path, start, end)
        self._fall_back_to_s3fs(f"it answers {response.status} {response.reason} to presigned URLs")
        return None

    def read(self, path: str, start: int, end: int) -> bytes | None:
        """Return a small range, truncated at the file's end, or None if s3fs must read it."""
        assert self._key_signer is not None
        url = self._key_signer.url(path, _URL_SECONDS)
        status, body = self._exchange(url, range_header(start, end))
        if status == 404 and b"<Code>NoSuchKey</Code>" in body:
            raise FileNotFoundError(path)
        return body if status == 206 and len(body) <= end - start else None

    def names(self, folder: str) -> list[str] | None:
        """List a folder with one request, or return None if s3fs must list it."""
        assert self._key_signer is not None
        status, body = self._exchange(self._key_signer.listing_url(folder, _URL_SECONDS), {})
        try:
            page = ElementTree.fromstring(body)
        except ElementTree.ParseError:
            return None
        if status != 200 or page.findtext("{*}IsTruncated") != "false":
            return None
        prefix = f"{folder}/".partition("/")[2]
        entries = [*page.iterfind("{*}Contents/{*}Key"), *page.iterfind("*/{*}Prefix")]
        names = {(entry.text or "").removeprefix(prefix).rstrip("/") for entry in entries}
        return sorted(names - {""})

    def _exchange(self, address: str, headers: dict[str, str]) -> tuple[int, bytes]:
        """Return the status and the body of a GET. The status is 0 if only s3fs can send it."""
        url = urlsplit(address)
        if self._obstacle(url):
            return 0, b""
        stream = self._streams.new(url)
        with closing(stream.connection), suppress(ssl.SSLCertVerificationError):
            response = stream.get(url, headers)
            return response.status, response.read()
        return 0, b""

    def head_request(self, path: str) -> HeadRequest | None:
        """Presign a HEAD request for the file and try it.

        Returns None if it does not find the file.
        """
        signer = self._signer
        url = signer.url(path, expires=_HEAD_SECONDS, client_method="head_object")
        if self._obstacle(urlsplit(url)):
            return None
        request = HeadRequest.for_url(url)
        if request.finds_file(self._timeout):
            return request
        if self._use_region_of_bucket(path, urlsplit(url)) is not signer:
            return self.head_request(path)
        return None

    def _use_region_of_bucket(self, path: str, refused: SplitResult) -> Any:
        """After a refusal, ask once for the bucket's region. Returns the client to sign with.

        botocore follows a redirect to the bucket's region, but still presigns for its configured
        region.
        """
        with self._mutex:
            if not self._asked_for_region:
                fs = self._load_fs()
                region = _region_of(fs, path)
                self._asked_for_region = True
                self._signer = _in_region(fs, region, refused.hostname or "") if region else fs
                self._urls.clear()
            return self._signer

    def _fall_back_to_s3fs(self, why: str) -> None:
        with self._mutex:
            if self._usable:
                self._usable = False
                log.warning("Downloads from %s take the slower way: %s.", self._location, why)

    def _sign(self, path: str) -> SplitResult | None:
        signed, url = self._urls.get(path, (0.0, None))
        # Sign again every minute, since temporary credentials may expire long before the URL does.
        if self._usable and (url is None or time.monotonic() - signed > 60):
            url = urlsplit(self._signer.url(path, expires=_URL_SECONDS))
            self._urls[path] = time.monotonic(), url
            if obstacle := self._obstacle(url):
                self._fall_back_to_s3fs(obstacle)
        return url if self._usable else None

    def _obstacle(self, url: SplitResult) -> str | None:
        """Say why only s3fs can send a request for this URL, or return None if we can."""
        if not self._key_signer:  # With one, storage_options has none of these.
            fs = self._load_fs()
            options = {
                *fs.client_kwargs,
                *fs.config_kwargs,
                *(["requester_pays"] if fs.requester_pays else []),
            }
            if found := sorted(options & {"requester_pays", "verify", "proxies", "client_cert"}):
                return f"storage_options has {found[0]}, which only s3fs applies"
        proxy = urllib.request.getproxies().get(url.scheme)
        if proxy and not urllib.request.proxy_bypass(url.netloc):
            return f"it is reached through a proxy, since NO_PROXY lacks {url.hostname}"
        return None


def _region_of(fs: Any, path: str) -> str | None:
    try:
        response = fs.call_s3("head_bucket", Bucket=fs.split_path(path)[0])
    except OSError as error:  # S3 names the region even when it refuses the request.
        response = getattr(error.__cause__, "response", None) or {}
    headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    region: str | None = headers.get("x-amz-bucket-region")
    return region


def _in_region(fs: Any, region: str, host: str) -> Any:
    """Make a client for another region, with the same session and so the same credentials."""
    config = dict(fs.config_kwargs)
    if re.search(r"\.s3(\.[a-z0-9-]+)?\.amazonaws\.com$", host):
        # Otherwise botocore presigns for the global endpoint, which does not serve newer regions.
        config["s3"] = {**config.get("s3", {}), "addressing_style": "virtual"}
    changes = {
        "client_kwargs": {**fs.client_kwargs, "region_name": region},
        "config_kwargs": config,
        "session": fs.session,
        "skip_instance_cache": True,
    }
    return type(fs)(**fs.storage_options | changes)
