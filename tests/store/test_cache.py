"""The node cache, in front of a sealed local store, which uses it as a remote one does."""

import ctypes
import mmap
import os
import shutil
from contextlib import closing

import pytest

from ray_ckpt.errors import Damaged, NoRoom, StoreError
from ray_ckpt.node import memory, notes
from ray_ckpt.store import prefetch
from ray_ckpt.store.remote import download
from tests.store.conftest import cached_blobs, stores
from tests.support.snapshots import (
    KEY,
    MIB,
    contents,
    flipped,
    ids,
    publish,
    read,
    restore,
)
from tests.support.waiting import eventually

pytestmark = [stores("local-sealed"), pytest.mark.usefixtures("store")]
HUGE = 1 << 22  # KPF_THP


def cached_keys(folder):
    return sorted({path.parent.name.split(".")[2] for path in cached_blobs(folder)})


def is_cached(repository, key=KEY):
    with closing(next(repository.candidates(key))) as snapshot:
        return snapshot.tier != "store"


def test_a_hit_does_not_need_the_store(store, node):
    publish(node("a"), blobs := contents())
    assert restore(node("b"))[0] == "store"
    shutil.rmtree(store.path)
    assert restore(node("a"))[1] == restore(node("b"))[1] == blobs


def test_looking_downloads_nothing_and_prefetch_everything(node, tmp_path):
    publish(node("a"), contents())
    with closing(next(node("b").candidates(KEY))) as snapshot:
        assert not (tmp_path / "b").exists()
        snapshot.prefetch()
        eventually(lambda: is_cached(node("b")))


def test_the_least_recently_used_goes_first(node, monkeypatch, tmp_path):
    for key in "xyz":
        publish(node("a"), {"image": os.urandom(MIB)}, key)
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", "2.5MiB")
    for key in "xy":
        restore(node("b"), key)
    for entry in (tmp_path / "b/snapshots").iterdir():  # file times are coarser than this test
        os.utime(entry, (0, entry.stat().st_mtime - 1))
    for key in "xz":
        restore(node("b"), key)
    assert cached_keys(tmp_path / "b") == ["x", "z"]


def test_a_snapshot_in_use_is_never_evicted(node, monkeypatch, tmp_path):
    blobs = {"image": os.urandom(MIB)}
    for key in "xy":
        publish(node("a"), blobs, key)
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", "1.5MiB")
    with closing(next(node("b").candidates("x"))) as held:
        read(held)
        assert restore(node("b"), "y") == ("store", blobs)
        assert cached_keys(tmp_path / "b") == ["x"]
    restore(node("b"), "y")
    assert cached_keys(tmp_path / "b") == ["y"]


def test_a_snapshot_larger_than_the_cache_is_published_and_restored(node, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", "1MiB")
    publish(node("b"), contents(), "small")
    publish(node("a"), blobs := contents(MIB))
    assert restore(node("b")) == ("store", blobs)
    assert cached_keys(tmp_path / "a") == []
    assert cached_keys(tmp_path / "b") == ["small"], "evicting it would not have helped"


def test_past_the_cache_only_a_few_blobs_are_held_at_a_time(node, monkeypatch):
    manifest = publish(node("a"), {f"device-{index}": os.urandom(MIB) for index in range(12)})
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", "0")
    monkeypatch.setattr(download, "SHARD_SIZE", MIB)
    made, unnamed_file = [], download._unnamed_file
    monkeypatch.setattr(download, "_unnamed_file", lambda b: made.append(b) or unnamed_file(b))
    with closing(next(node("b").candidates(KEY))) as snapshot:
        for taken, (_, fd) in enumerate(snapshot.fetch(manifest.blobs), 1):
            eventually(lambda taken=taken: len(made) >= min(taken + 2, 12))
            assert len(made) <= taken + 2
            os.close(fd)


def test_a_cache_that_fills_up_meanwhile_does_not_stop_the_restore(node, small_mount):
    publish(node("a"), blobs := contents(MIB))
    disk = small_mount("b", "8m")
    with closing(next(node("b").candidates(KEY))) as snapshot:
        assert snapshot.destination() == "ram"
        (disk / "filler").write_bytes(bytes(6 * MIB))
        assert read(snapshot) == blobs
    assert not list(disk.rglob("*.part"))


def test_a_cache_that_cannot_be_made_does_not_stop_the_restore(node, tmp_path):
    publish(node("a"), blobs := contents())
    (tmp_path / "file").touch()
    assert restore(node("file/cache")) == ("store", blobs)
    with pytest.raises(StoreError, match="RAY_CKPT_CACHE_DIR"):
        node("file/cache").draft(KEY, 1)


def test_ram_is_used_while_the_cgroup_has_headroom(node, monkeypatch, small_mount, tmp_path):
    blobs = {"image": os.urandom(MIB)}
    for key in "xyz":
        publish(node("a"), blobs, key)
    ram = small_mount("ram", "64m")
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_DIR", str(ram))
    restore(node("b"), "x")
    assert restore(node("b"), "x") == ("ram", blobs)
    monkeypatch.setattr(memory, "ram_headroom", lambda: MIB)
    assert restore(node("b"), "y")[1] == blobs
    assert (cached_keys(ram), cached_keys(tmp_path / "b")) == (["x"], ["y"])


def test_a_prefetched_snapshot_in_ram_gets_huge_pages(node, monkeypatch, small_mount):
    publish(node("a"), blobs := {"image": os.urandom(5 * MIB)})
    ram = small_mount("ram", "64m")
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_DIR", str(ram))
    (manifest,) = node("b").manifests()
    assert prefetch.prefetch(node("b"), KEY, manifest.id) == "ram"
    (path,) = cached_blobs(ram)
    assert [bool(flags & HUGE) for flags in page_flags(path)] == [True, True, False]
    assert restore(node("b")) == ("ram", blobs)


def page_flags(path):
    """The kernel's flags for the first page of each 2 MiB of a file."""
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapped,
        open("/proc/self/pagemap", "rb", buffering=0) as frames,
        open("/proc/kpageflags", "rb", buffering=0) as flags,
    ):
        assert mapped[:]  # a page that was not touched has no frame
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        pages = range(start >> 12, (start + len(mapped)) >> 12, 512)
        return [word(flags, word(frames, page) % 2**55) for page in pages]


def word(file, index):
    return int.from_bytes(os.pread(file.fileno(), 8, 8 * index), "little")


def test_with_no_room_anywhere_the_error_says_so(node, monkeypatch, small_mount):
    publish(node("a"), contents(MIB))
    monkeypatch.setenv("TMPDIR", str(small_mount("b", "64m")))
    monkeypatch.setattr(memory, "ram_headroom", lambda: MIB)
    with pytest.raises(NoRoom, match="Raise the memory limit"):
        restore(node("b"))
    with pytest.raises(NoRoom, match="RAY_CKPT_CACHE_DIR"):
        node("b").draft(KEY, 3 * MIB)


def test_damage_in_the_cache_leaves_the_stores_copy_alone(node, tmp_path):
    publish(node("a"), blobs := contents())
    path = cached_blobs(tmp_path / "a")[0]
    path.write_bytes(flipped(path.read_bytes()))
    candidates = node("a").candidates(KEY)
    with closing(next(candidates)) as cached:
        with pytest.raises(Damaged):
            read(cached)
        cached.discard()
    with closing(next(candidates)) as stored:
        assert (stored.tier, read(stored)) == ("store", blobs)


def test_damage_in_a_half_filled_entry_is_not_held_against_the_store(node, tmp_path):
    publish(node("a"), blobs := contents())
    spoilt, missing, _ = cached_blobs(tmp_path / "a")
    spoilt.write_bytes(flipped(spoilt.read_bytes()))
    missing.unlink()
    with closing(next(node("a").candidates(KEY))) as snapshot:
        with pytest.raises(Damaged):
            read(snapshot)
        snapshot.discard()
    assert restore(node("a")) == ("store", blobs)


@pytest.mark.parametrize("name", ["manifest", "image.blob", "reserved", "lock"])
def test_a_file_missing_from_the_cache_costs_a_download_at_most(node, tmp_path, name):
    publish(node("a"), blobs := contents())
    next((tmp_path / "a/snapshots").glob(f"*/{name}")).unlink()
    assert restore(node("a"))[1] == blobs
    assert is_cached(node("a"))


def test_two_stores_do_not_share_entries(node, monkeypatch, tmp_path):
    publish(node("a"), contents())
    monkeypatch.setenv("RAY_CKPT_STORE", str(tmp_path / "another"))
    assert ids(node("a")) == []


@pytest.mark.parametrize("fault", [0o777, 0o1777, 0o770, "owner"])
def test_a_cache_that_another_user_can_write_is_refused(node, tmp_path, fault):
    publish(node("a"), contents())
    notes.remember("topic", "planted", 60)
    if fault != "owner":
        (tmp_path / "a").chmod(fault)
    elif os.getuid() == 0:
        os.chown(tmp_path / "a", 12345, 12345)
    else:
        pytest.skip("needs root")
    for attempt in (lambda: ids(node("a")), lambda: node("a").draft(KEY, 1)):
        with pytest.raises(StoreError, match="Another user can write the cache"):
            attempt()
    assert notes.recall("topic") is None


def test_a_ram_folder_that_is_not_ours_is_passed_over(node, monkeypatch, tmp_path):
    (taken := tmp_path / "taken").mkdir()
    taken.chmod(0o777)
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_DIR", str(taken))
    publish(node("a"), contents())
    assert is_cached(node("a"))
    assert list(taken.iterdir()) == []


def test_eviction_touches_only_the_caches_own_entries(node, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_CKPT_STORE", str(tmp_path / "a/snapshots"))
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", "4MiB")
    others = [tmp_path / "a/snapshots/backup/rows", tmp_path / "a/notes/mine"]
    for path in others:
        path.parent.mkdir(0o700, parents=True)
        path.write_text("mine")
    for key in ("first", "second"):
        publish(node("a"), contents(MIB), key)
    notes.remember("topic", "reason", 1)
    assert [path.read_text() for path in others] == ["mine", "mine"]
    assert len(ids(node("b"), "first")) == len(ids(node("b"), "second")) == 1


def test_an_empty_disk_is_used_before_a_recent_snapshot_leaves_ram(node, monkeypatch, tmp_path):
    for key in ("first", "second", "third"):
        publish(node("a"), contents(MIB), key)
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_DIR", str(ram := tmp_path / "ram"))
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_SIZE", "4MiB")
    for key in ("first", "second"):
        restore(node("b"), key)
    assert (cached_keys(ram), cached_keys(tmp_path / "b")) == (["first"], ["second"])
    os.utime(cached_blobs(ram)[0].parent, (1, 1))
    restore(node("b"), "third")
    assert cached_keys(ram) == ["third"]
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_SIZE", "0")
    assert not is_cached(node("b"), "third")
