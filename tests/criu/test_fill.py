"""The page fill, aimed at this process's own memory."""

import ctypes
import os
import struct
import threading
from contextlib import closing

import pytest

from ray_ckpt.criu.packing import CHUNK_SIZE
from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.gpu.sleep import RamFiles
from ray_ckpt.native import bulk
from ray_ckpt.sandbox.supervisor import dump_restore

SIZE = (9 << 20) + 4096


@pytest.fixture(params=["huge pages", "disk"])
def fd(request, tmp_path):
    if request.param == "disk":
        fd = os.open(tmp_path / "blob", os.O_RDWR | os.O_CREAT)
    else:
        with closing(RamFiles()) as files:
            fd = files.create("blob")
    os.pwrite(fd, os.urandom(SIZE), 0)
    with closing(bulk.Mapping(fd, SIZE)) as file:
        if request.param != "disk" and not file.address:
            pytest.skip("the kernel has no huge pages to give")
    yield fd
    os.close(fd)


def fill(fd, harm=lambda fd: None, patience=60):
    """The blob's first page goes to the end of the memory, and the rest before it."""
    memory, sums = ctypes.create_string_buffer(SIZE), bulk.checksum_file(fd, 0, SIZE, CHUNK_SIZE)
    pid, start = os.getpid(), ctypes.addressof(memory)
    extents = struct.pack("<6Q", pid, start + SIZE - 4096, 4096, pid, start, SIZE - 4096)
    harm(fd)
    dump_restore.fill([fd], [("pages-0", SIZE, CHUNK_SIZE, sums, extents)], patience)
    return memory.raw


def test_pages_go_to_their_extents(fd):
    assert fill(fd) == os.pread(fd, SIZE, 4096) + os.pread(fd, 4096, 0)


@pytest.mark.parametrize("at", [0, CHUNK_SIZE - 1, 5_000_003, SIZE - 1])
def test_a_flipped_bit_is_found(fd, at):
    with pytest.raises(Damaged, match=r"pages-0 .* checksum"):
        fill(fd, lambda fd: os.pwrite(fd, bytes([os.pread(fd, 1, at)[0] ^ 1]), at))


def test_a_short_file_is_an_error_and_no_crash(fd):
    with pytest.raises(Damaged, match=r"pages-0 .* shorter"):
        fill(fd, lambda fd: os.ftruncate(fd, 4 << 20))


def test_threads_that_stalled_keep_their_mapping(fd, monkeypatch):
    answers, stuck = threading.Event(), []

    def stall(file, *_):
        stuck.append((file, file.address))
        answers.wait()

    monkeypatch.setattr(bulk, "fill", stall)
    with pytest.raises(StoreError, match="no progress"):
        fill(fd, patience=0.2)
    answers.set()
    file, address = stuck[0]
    with closing(file):
        assert file.address == address
