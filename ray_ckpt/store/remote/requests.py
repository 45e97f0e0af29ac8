"""A request is a list of byte ranges that follow each other in one file of a store."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ray_ckpt.store.chunks.encoding import EncodedChunk
from ray_ckpt.store.pieces import write

# Turns a range's stored bytes into the bytes to write. The stored bytes come in pieces, and each
# piece overwrites the buffer of the one before.
Decode = Callable[[Iterable[memoryview]], Iterable[bytes | memoryview]]


class Range(NamedTuple):
    """A small part of a store's file, which is decoded as a whole."""

    path: str
    offset: int
    size: int
    target: int  # The offset in the local file.
    decode: Decode = iter
    chunk: EncodedChunk | None = None  # What `decode` decodes, if the range is such a chunk.


def group(ranges: list[Range], most: int) -> list[list[Range]]:
    """Group ranges that follow each other in the store into requests of about `most` bytes."""
    requests: list[list[Range]] = []
    end = None
    for one in ranges:
        if end != (one.path, one.offset) or one.offset - requests[-1][0].offset >= most:
            requests.append([])
        requests[-1].append(one)
        end = one.path, one.offset + one.size
    return requests


def write_response(
    request: list[Range], pieces: Iterator[memoryview], fd: int, on_written: Callable[[int], None]
) -> None:
    """Decode the response's pieces, and write each range to its place in the local file."""
    rest = memoryview(b"")

    def take(size: int) -> Iterator[memoryview]:
        nonlocal rest
        while size:
            rest = rest or next(pieces)
            taken, rest = rest[:size], rest[size:]
            size -= len(taken)
            yield taken

    for one in request:
        target = one.target
        for data in one.decode(take(one.size)):
            write(fd, target, data)
            target += len(data)
            on_written(len(data))
