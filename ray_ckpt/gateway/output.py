"""Keeps the latest output of a model's servers, for `ray-ckpt logs` and the web page."""

import codecs
import itertools
import os
import re
import sys
import threading
from collections import deque
from contextlib import suppress

import msgspec

_KEPT_CHARACTERS = 1 << 20
_PIECE_COST = 64  # what each piece counts for beside its text, so that tiny ones fill the limit too
# A server may repeat what a client has sent, and that must not steer the reader's terminal.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")

# For each replica, how many pieces of output have been read. `ray-ckpt serve` is the replica "".
Cursor = dict[str, int]


class Excerpt(msgspec.Struct):
    text: str
    cursor: Cursor


class RecentOutput:
    """One model's output, over all of its starts. Any thread may use it."""

    def __init__(self) -> None:
        self._pieces: deque[str] = deque()
        self._size = 0
        self._dropped = 0  # the number of pieces that are no longer kept
        self._lock = threading.Lock()

    def new_pipe(self) -> int:
        """Returns a pipe's write end. What is written there also goes to our standard error."""
        read_end, write_end = os.pipe()
        threading.Thread(target=self._copy, args=(read_end,), daemon=True).start()
        return write_end

    def after(self, cursor: Cursor, replica: str) -> Excerpt:
        with self._lock:
            end = self._dropped + len(self._pieces)
            seen = cursor.get(replica, 0)
            # A cursor beyond the end is from before the gateway was restarted.
            skipped = max(seen - self._dropped, 0) if seen <= end else 0
            return Excerpt("".join(itertools.islice(self._pieces, skipped, None)), {replica: end})

    def _copy(self, fd: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(fd, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                text = decoder.decode(data)
                self._keep(_TERMINAL_CODES.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))
                with suppress(OSError, ValueError):  # a full pipe would block the server
                    sys.stderr.write(text)
                    sys.stderr.flush()

    def _keep(self, text: str) -> None:
        with self._lock:
            self._pieces.append(text)
            self._size += len(text) + _PIECE_COST
            while self._size > _KEPT_CHARACTERS:
                self._size -= len(self._pieces.popleft()) + _PIECE_COST
                self._dropped += 1
