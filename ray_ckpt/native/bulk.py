"""Wraps native/bulk, which checksums, searches and copies host memory without the GIL."""

import ctypes as C
import os
import struct
from collections.abc import Collection

from ray_ckpt.errors import Damaged
from ray_ckpt.native import library_path

_library = C.CDLL(library_path("bulk"), use_errno=True)
_library.rc_checksum.restype = C.c_uint64
_library.rc_checksum.argtypes = [C.c_void_p, C.c_size_t]
_library.rc_checksum_file.argtypes = [C.c_int, C.c_uint64, C.c_uint64, C.c_uint64, C.c_void_p]
_library.rc_checksum_packed.argtypes = [C.c_int, C.c_uint64, C.c_uint32, C.c_void_p]
_library.rc_make_huge.argtypes = [C.c_int, C.c_uint64]
_library.rc_map_huge.restype = C.c_uint64
_library.rc_map_huge.argtypes = [C.c_int, C.c_size_t]
_library.rc_unmap.argtypes = [C.c_uint64, C.c_size_t]
_library.rc_fill.argtypes = [C.c_int, *[C.c_uint64] * 4, C.c_char_p, C.c_char_p, C.c_uint64]
_library.rc_find.restype = C.c_size_t
_size = C.c_size_t
_library.rc_find.argtypes = [C.c_void_p, _size, _size, _size, C.c_char_p, _size, C.c_void_p, _size]

_SHORT, _MISMATCH = -2, -3  # status codes, as in native/files.h

# A byte string to search for: its first four bytes, its size and its hash (native/needle.h).
Needle = tuple[int, int, int]


class Mapping:
    """A file to read, mapped if it is in RAM on huge pages. Otherwise `address` is 0."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self._size = size
        self.address: int = _library.rc_map_huge(fd, size)

    def close(self) -> None:
        """Unmap the file. Its descriptor stays open."""
        _library.rc_unmap(self.address, self._size)
        self.address = 0


def checksum(data: bytes | bytearray | memoryview) -> int:
    """The checksum of one chunk, as native/checksum.h defines it."""
    if isinstance(data, bytes) or memoryview(data).readonly:
        data = bytes(data)
        return int(_library.rc_checksum(data, len(data)))
    size = memoryview(data).nbytes  # a writable buffer is read in place, without a copy
    return int(_library.rc_checksum((C.c_char * size).from_buffer(data), size))


def checksum_file(fd: int, offset: int, size: int, chunk_size: int) -> bytes:
    """The checksum of each chunk of a range, as little-endian 64-bit words."""
    sums = C.create_string_buffer(-(-size // chunk_size) * 8)
    _raise_for(_library.rc_checksum_file(fd, offset, size, chunk_size, sums))
    return sums.raw


def checksum_packed(fd: int, offset: int, size: int) -> bytes:
    """The checksum of a packed chunk of GPU memory, once it is unpacked."""
    found = C.create_string_buffer(8)
    _raise_for(_library.rc_checksum_packed(fd, offset, size, found))
    return found.raw


def make_huge(fd: int, size: int) -> None:
    """Give a new, empty file in RAM this size, on huge pages where the kernel has them.

    Files on other file systems only get the size. `fd` must be open for reading and writing.
    """
    _raise_for(_library.rc_make_huge(fd, size))


def fill(blob: Mapping, offset: int, size: int, chunk: int, sums: bytes, extents: bytes) -> None:
    """Verify a range of a blob of pages, and write it into stopped processes.

    `sums` (the checksums) and `extents` (PID, address and length, 64 bits each) cover the whole
    blob.
    """
    where = blob.fd, blob.address, offset, size
    _raise_for(_library.rc_fill(*where, chunk, sums, extents, len(extents) // 24))


def needle_for(data: bytes) -> Needle:
    digest = 0x811C9DC5  # FNV-1a, as in native/needle.h
    for byte in data:
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return int.from_bytes(data[:4], "little"), len(data), digest


def find(
    data: memoryview, start: int, stop: int, needles: Collection[Needle]
) -> list[tuple[int, Needle]]:
    """Each needle's matches that begin between two offsets, at a multiple of four.

    `data` must be writable, because ctypes takes the address of no other buffer.
    """
    ordered = sorted(needles)
    packed = b"".join(struct.pack("<III", *needle) for needle in ordered)
    address = C.addressof(C.c_char.from_buffer(data))
    room = 1024
    while True:
        found = (C.c_uint64 * (2 * room))()
        count = _library.rc_find(address, len(data), start, stop, packed, len(ordered), found, room)
        if count <= room:
            return [(found[2 * at], ordered[found[2 * at + 1]]) for at in range(count)]
        room = count


def _raise_for(status: int) -> None:
    if status == _SHORT:
        raise Damaged("it is shorter than the manifest says")
    if status == _MISMATCH:
        raise Damaged("a chunk does not match its checksum")
    if status:
        raise OSError(C.get_errno(), os.strerror(C.get_errno()))
