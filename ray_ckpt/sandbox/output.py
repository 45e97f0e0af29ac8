"""Forwards the engine's standard output and standard error to the owner's."""

import codecs
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

# Gets the stream's number (1 or 2) and some output. If it returns True, that is not forwarded.
Listener = Callable[[int, bytes], bool]


class Output:
    """Gives the engine pipes to write to, which CRIU can replace in a copy, unlike a terminal."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self.write_ends: list[int] = []
        self._threads: list[threading.Thread] = []
        for stream in (1, 2):
            read_end, write_end = os.pipe()
            self.write_ends.append(write_end)
            thread = threading.Thread(target=self._forward, args=(stream, read_end), daemon=True)
            self._threads.append(thread)
            thread.start()

    def finish(self) -> None:
        """Wait for the remaining output of an engine that has ended."""
        for thread in self._threads:
            thread.join(5)

    def _forward(self, stream: int, fd: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(fd, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                with suppress(Exception):  # keep reading, or a full pipe would block the engine
                    if not (self._listener and self._listener(stream, data)):
                        target = sys.stdout if stream == 1 else sys.stderr
                        target.write(decoder.decode(data))
                        target.flush()
