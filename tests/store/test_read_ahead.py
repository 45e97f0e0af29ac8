import ctypes
import mmap
import os
import threading
from contextlib import closing

import pytest

from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.repository import Repository
from tests.support.snapshots import KEY, MIB, contents, publish, read
from tests.support.waiting import eventually


def cached_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        pages = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), pages) == 0
        return sum(page & 1 for page in pages.raw) / len(pages)


@pytest.fixture
def evicted(tmp_path):
    repository = Repository(str(tmp_path / "store"), {})
    publish(repository, contents(20 * MIB))
    files = {path.stem: path for path in (tmp_path / "store").rglob("*.blob")}
    for path in files.values():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_share(path):
            pytest.skip("this file system keeps its files in RAM")
    with closing(next(repository.candidates(KEY))) as snapshot:
        yield snapshot, files


def test_the_process_image_is_read_ahead_and_gpu_memory_is_not(evicted):
    snapshot, files = evicted
    snapshot.prefetch()
    eventually(lambda: min(cached_share(files[name]) for name in ("image", "pages-0")) > 0.9)
    assert [cached_share(path) for name, path in files.items() if "-device-" in name] == [0]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_missing_file_is_reported_by_its_reader(evicted):
    snapshot, files = evicted
    files["pages-0"].unlink()
    snapshot.prefetch()
    eventually(lambda: cached_share(files["image"]) > 0.9)
    with pytest.raises(Damaged, match="pages-0"):
        read(snapshot)


def test_a_mount_that_stalled_the_read_ahead_is_not_waited_for_again(evicted, monkeypatch):
    snapshot, _ = evicted
    answers, asked = threading.Event(), []
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", "0.2")
    monkeypatch.setattr(Folder, "open_blob", lambda _, blob: asked.append(blob) or answers.wait())
    snapshot.prefetch()
    eventually(lambda: asked)
    with pytest.raises(StoreError, match="no progress"):
        read(snapshot)
    answers.set()
    assert len(asked) == 1
