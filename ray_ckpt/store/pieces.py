"""The size of a piece, and how to write one to a local file.

They have a module of their own so that a download worker can import them without importing msgspec.
"""

import os

# Blobs are transferred and sealed in pieces of this size. It is part of the stored format.
PIECE = 1 << 20


def write(fd: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written
