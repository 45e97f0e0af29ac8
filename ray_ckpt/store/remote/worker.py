"""A process that downloads and decodes chunks for workers.py. Its arguments are its channels.

It handles no errors. It reports that a request has failed, and the owner then makes it itself.
The download waits for this module's imports, so keep them few.
"""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn
from urllib.parse import urlsplit

from ray_ckpt.rpc.channel import Channel
from ray_ckpt.store.chunks.encoding import Codec, EncodedChunk
from ray_ckpt.store.remote import requests
from ray_ckpt.store.remote.http_streams import Streams, range_header

_REPORT_SECONDS = 0.1

# A chunk's offset in the local file, and then the fields of its EncodedChunk.
_Row = tuple[int, str, bytes, int, int]


class _Server:
    """Answers the requests of one channel.

    Each answer has the bytes written since the last one, and whether the request has succeeded,
    which is None while it goes on.
    """

    def __init__(self, channel: Channel, codec: Codec, streams: Streams) -> None:
        self._channel = channel
        self._codec = codec
        self._streams = streams
        self._unreported = 0
        self._reported_at = 0.0

    def run(self) -> NoReturn:
        with suppress(EOFError, OSError):  # The owner has ended, or has closed the channel.
            while True:
                (url, offset, rows), (fd,) = self._channel.receive()
                self._reported_at = time.monotonic()
                try:
                    has_succeeded = self._copy(url, offset, rows, fd)
                except Exception:
                    has_succeeded = False
                os.close(fd)
                self._report(has_succeeded)
        os._exit(0)

    def _copy(self, address: str, offset: int, rows: list[_Row], fd: int) -> bool:
        request = []
        end = offset
        for row in rows:
            chunk = EncodedChunk(*row[1:])
            decode = partial(self._codec.decode, chunk)
            request.append(requests.Range(address, end, chunk.stored_size, row[0], decode))
            end += chunk.stored_size
        url = urlsplit(address)
        stream = self._streams.of_this_thread(url)
        response = stream.get(url, range_header(offset, end))
        try:
            if response.status != 206 or response.length != end - offset:
                return False
            requests.write_response(request, stream.pieces(response, end - offset), fd, self._count)
            return True
        finally:
            stream.finish(response)

    def _count(self, size: int) -> None:
        self._unreported += size
        if time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._report(None)

    def _report(self, has_succeeded: bool | None) -> None:
        self._channel.send((self._unreported, has_succeeded))
        self._unreported = 0
        self._reported_at = time.monotonic()


def main() -> None:
    channels = [Channel(socket.socket(fileno=int(fd))) for fd in sys.argv[1:]]
    # Each channel begins with the same message.
    (sealing_key, timeout), *_ = [channel.receive()[0] for channel in channels]
    codec = Codec(sealing_key)
    streams = Streams(timeout)
    first, *others = [_Server(channel, codec, streams) for channel in channels]
    # These are daemon threads so that the process ends if one cannot be started. Otherwise the
    # owner would wait for an answer on that thread's channel.
    for server in others:
        threading.Thread(target=server.run, daemon=True).start()
    first.run()
