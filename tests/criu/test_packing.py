import os
import struct
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_ckpt.criu import protobuf
from ray_ckpt.criu.packing import PackedFile, Packer, Unpacker
from ray_ckpt.errors import Damaged
from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import OpenBlobs


class InMemory:
    def create(self, name):
        return os.memfd_create(name)


@pytest.fixture
def packed(tmp_path):
    root = tmp_path / "in"
    (root / "folder").mkdir(parents=True)
    files = {"empty": b"", "folder/small": b"abc", "large": os.urandom((9 << 20) + 3)}
    for name, data in files.items():
        (root / name).write_bytes(data)
    os.link(root / "large", root / "twin")
    os.symlink("folder/small", root / "link")
    with closing(OpenBlobs(InMemory())) as blobs, closing(Packer(blobs, "files")) as packer:
        entries = packer.add_folder(str(root))
        yield files, entries, packer.finish(), blobs


def test_a_folder_comes_back_with_its_links(packed, tmp_path):
    files, entries, blobs, source = packed
    out = tmp_path / "out"
    out.mkdir()
    with closing(Unpacker()) as unpacker:
        unpacker.fetch(source, blobs)
        unpacker.extract(entries, str(out))
    assert {name: (out / name).read_bytes() for name in files} == files
    assert (out / "twin").samefile(out / "large")
    assert os.readlink(out / "link") == "folder/small"


@pytest.mark.parametrize(
    "harm", [lambda fd: os.ftruncate(fd, 9 << 20), lambda fd: os.pwrite(fd, b"harm", 8_500_000)]
)
def test_damage_is_found(packed, harm):
    _, _, blobs, source = packed
    ((_, fd),) = source.fetch(blobs[-1:])
    harm(fd)
    os.close(fd)
    with closing(Unpacker()) as unpacker, pytest.raises(Damaged, match="files-0"):
        unpacker.fetch(source, blobs)


@pytest.mark.parametrize(
    "entries",
    [
        [PackedFile("../escaped", "folder")],
        [PackedFile("..", "folder"), PackedFile("../escaped", "folder")],
        [PackedFile("{outside}/escaped", "folder")],
        [PackedFile("door", "symlink", target="{outside}"), PackedFile("door/escaped", "folder")],
        [PackedFile("copy", "hardlink", target="../escaped")],
    ],
)
def test_paths_cannot_leave_the_folder(entries, tmp_path):
    (tmp_path / "out").mkdir()
    for entry in entries:
        entry.path = entry.path.format(outside=tmp_path)
        entry.target = entry.target.format(outside=tmp_path)
    with pytest.raises(Damaged, match="outside the sandbox"):
        Unpacker().extract(entries, str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["out"]


@given(st.binary(max_size=300))
def test_the_checksum_is_the_documented_one(data):
    total, mask = 0, 2**64 - 1
    for index, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(-len(data) % 8)), 1):
        x = (word + index * 0x9E3779B97F4A7C15) & mask
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & mask
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & mask
        total += x ^ x >> 31
    assert bulk.checksum(data) == total & mask


@given(st.dictionaries(st.integers(1, 40), st.integers(0, 2**64 - 1)))
def test_messages_of_numbers_round_trip(numbers):
    assert protobuf.decode(protobuf.encode(numbers)) == {k: [v] for k, v in numbers.items()}
