"""HTTP connections that read large responses a piece at a time, one connection for each thread."""

import http.client
import os
import socket
import ssl
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult

from ray_ckpt.errors import StoreError
from ray_ckpt.store.pieces import PIECE

# The time limit is split into this many waits, because a read that has got only part of its bytes
# still waits for its whole limit before it returns them.
_WAITS = 8


class _FillingSocket(socket.socket):
    """Fills a large buffer with one system call, however small the packets are.

    Each call gives up the GIL and takes it again. With a call for each packet, dozens of download
    threads would keep the GIL from each other, and from the rest of the restore.
    """

    def limit_waits(self, seconds: float) -> None:
        # MSG_WAITALL waits only on a blocking socket, so the kernel has to apply the time limit.
        self.setblocking(True)
        limit = struct.pack("ll", *divmod(round(seconds / _WAITS * 1e6), 10**6))
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        # http.client reads ahead only into its own small buffer. A large one is for a known body.
        if len(buffer) >= PIECE // 2:
            flags |= socket.MSG_WAITALL
        for _ in range(_WAITS):
            with suppress(BlockingIOError):
                return super().recv_into(buffer, nbytes, flags)
        raise TimeoutError("timed out")


class _PlainConnection(http.client.HTTPConnection):
    def connect(self) -> None:
        super().connect()
        self.sock = _FillingSocket(fileno=self.sock.detach())
        self.sock.limit_waits(self.timeout or 0)


class Stream:
    """One thread's connection, and the buffer that it reads into."""

    def __init__(self, host: str, connection: http.client.HTTPConnection) -> None:
        self.host = host
        self.connection = connection
        self.buffer = memoryview(bytearray(PIECE))

    def get(self, url: SplitResult, headers: dict[str, str]) -> http.client.HTTPResponse:
        try:
            self.connection.request("GET", f"{url.path}?{url.query}".rstrip("?"), headers=headers)
            return self.connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            self.connection.close()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise
            # The store's URL does not say which server this is.
            raise ConnectionError(f"no answer from {url.scheme}://{self.host}: {error}") from error

    def pieces(self, response: http.client.HTTPResponse, size: int) -> Iterator[memoryview]:
        try:
            for offset in range(0, size, PIECE):
                piece = self.buffer[: min(PIECE, size - offset)]
                if response.readinto(piece) != len(piece):
                    raise ConnectionError("the response was truncated")
                yield piece
        finally:
            self.finish(response)

    def finish(self, response: http.client.HTTPResponse) -> None:
        """Close the connection unless the response was read to its end, which allows its reuse."""
        if not response.isclosed():
            response.close()
            self.connection.close()

    def __del__(self) -> None:
        self.connection.close()


class Streams:
    """Makes connections that give up after `timeout` seconds without a byte."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._mutex = threading.Lock()
        self._tls: ssl.SSLContext | None = None
        self._local = threading.local()

    def of_this_thread(self, url: SplitResult) -> Stream:
        stream: Stream | None = getattr(self._local, "stream", None)
        if stream is None or stream.host != url.netloc:
            stream = self._local.stream = self.new(url)
        return stream

    def new(self, url: SplitResult) -> Stream:
        host = url.netloc
        if url.scheme == "http":
            return Stream(host, _PlainConnection(host, timeout=self._timeout))
        with self._mutex:
            tls = self._tls = self._tls or _tls_context()
        return Stream(host, http.client.HTTPSConnection(host, timeout=self._timeout, context=tls))


def _tls_context() -> ssl.SSLContext:
    bundle = os.environ.get("AWS_CA_BUNDLE")
    try:
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:  # A FileNotFoundError would be taken for a file that the store lacks.
        raise StoreError(
            f"Cannot read the certificates in {bundle} ({error.strerror}).",
            fix="Set AWS_CA_BUNDLE to a PEM file, or unset it.",
        ) from None


def range_header(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}
