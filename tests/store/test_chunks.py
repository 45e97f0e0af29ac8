"""Chunks that snapshots share, in the store and in the node cache."""

import os
import random
import time
from contextlib import closing

import pytest

from ray_ckpt.errors import Damaged
from ray_ckpt.store.chunks import collector, writer
from ray_ckpt.store.chunks.directory import Directory
from ray_ckpt.store.remote import download
from ray_ckpt.store.remote.ranges import Ranges
from tests.store.conftest import cached_blobs, stores
from tests.support.snapshots import (
    CHUNK,
    MIB,
    SECRET,
    finished,
    flipped,
    ids,
    publish,
    read,
    restore,
    same_checksum,
)
from tests.support.waiting import eventually


def weights(*seeds):
    return b"".join(random.Random(seed).randbytes(CHUNK) for seed in seeds)


def model(*seeds):
    return {"image": os.urandom(100), "device-0": weights(*seeds)}


def stored_size():
    """The size of one chunk of `weights` in the store. Sealing adds an authentication tag."""
    return CHUNK + (16 if os.environ.get("RAY_CKPT_KEY") else 0)


def chunk_files(store):
    return [name for name in store.files() if name.startswith("_chunks/") and ".blob" in name]


def stored_chunks(store):
    return sum(len(store.read(name)) for name in chunk_files(store)) // CHUNK


def cached_chunks(folder):
    statuses = (path.stat() for path in cached_blobs(folder))
    return sum({status.st_ino: status.st_size for status in statuses}.values()) // CHUNK


@stores()
def test_a_new_release_stores_only_what_is_new(store, node, tmp_path):
    held = {"files-0": os.urandom(4 * CHUNK)}
    publish(node("a"), old := model(*range(8)) | held, "old")
    publish(node("a"), new := model(100, *range(7)) | held, "new")  # at another offset, too
    assert stored_chunks(store) == 8 + 4 + 1
    assert (restore(node("b"), "old")[1], restore(node("b"), "new")[1]) == (old, new)
    assert restore(node("a"), "new")[1] == new
    assert {cached_chunks(tmp_path / name) for name in "ab"} in ({0}, {8 + 4 + 1})


def ranks():
    """The GPU memory of four ranks, with 14 distinct chunks. The last has none of its own."""
    seeds = [
        (0, 1, 2, 3, 4, 4, 5, 6),
        (10, 2, 11, 12, 0, 13, 1, 14),
        (15, 16, 0, 1),
        (16, 13, 6, 0),
    ]
    return {f"device-{at}": weights(*some) for at, some in enumerate(seeds)}


@stores()
def test_what_ranks_have_in_common_is_stored_and_downloaded_once(
    store, node, tmp_path, monkeypatch
):
    publish(node("a"), blobs := ranks(), "key")
    assert stored_chunks(store) == 14
    downloaded = []
    copy = Ranges.copy

    def counted(self, ranges, *args, **kwargs):
        downloaded.extend(one.size for one in ranges)
        copy(self, ranges, *args, **kwargs)

    monkeypatch.setattr(Ranges, "copy", counted)
    for name in "abb":
        assert restore(node(name), "key")[1] == blobs
    expected = 0 if node("b").location.is_local and not os.environ.get("RAY_CKPT_KEY") else 14
    assert [cached_chunks(tmp_path / name) for name in "ab"] == [expected] * 2
    assert sum(downloaded) // CHUNK == expected


@stores("local-sealed")
def test_a_blob_downloads_the_files_of_other_blobs_that_it_needs(store, node, tmp_path):
    manifest = publish(node("a"), blobs := ranks(), "key")
    with closing(next(node("b").candidates("key"))) as snapshot:
        snapshot.check([blob for blob in manifest.blobs if blob.name == "device-3"])
    assert cached_chunks(tmp_path / "b") == 14
    assert restore(node("b"), "key")[1] == blobs


@stores("s3", "s3-sealed")
def test_a_node_with_the_last_release_fetches_only_what_is_new(store, node, monkeypatch, tmp_path):
    publish(node("a"), model(*range(8)), "old")
    restore(node("b"), "old")
    publish(node("a"), new := model(100, *range(7)), "new")
    publish(node("a"), little := model(0, 101, 102, 103), "little")
    first = max(chunk_files(store), key=lambda n: len(store.read(n)))
    store.relay.requests.clear()
    assert restore(node("b"), "little") == ("store", little), "too little of the file to link it"
    monkeypatch.setenv("RAY_CKPT_CACHE_SIZE", str(9 * CHUNK + 1000))
    assert restore(node("b"), "new") == ("store", new)
    assert store.relay.count("GET", first) == 0
    assert cached_chunks(tmp_path / "b") == 9, "its files outlast the entry that they came from"


@stores("local-sealed")
def test_chunks_move_from_disk_to_ram_without_the_store(store, node, monkeypatch, small_mount):
    publish(node("a"), model(*range(4)), "old")
    publish(node("b"), new := model(*range(4)), "new")
    monkeypatch.setenv("RAY_CKPT_RAM_CACHE_DIR", str(small_mount("ram", "64m")))
    store.delete(*chunk_files(store))
    assert restore(node("a"), "new") == ("store", new)
    assert restore(node("a"), "new") == ("ram", new)


@stores("local-sealed")
def test_nothing_is_shared_across_sealing_keys(store, node, monkeypatch):
    blobs = model(*range(4)) | {"files-0": b"a held secret...." * (MIB // 16)}
    addresses = []
    for secret in (SECRET, SECRET.upper()):
        monkeypatch.setenv("RAY_CKPT_KEY", secret)
        manifest = publish(node("a"), blobs)
        addresses.append(node("a").catalog.chunks.read_map(f"{manifest.key}/{manifest.id}").sizes())
        assert restore(node("b"))[1] == blobs
    assert addresses[0].keys().isdisjoint(addresses[1])
    assert len(chunk_files(store)) == 4
    assert not any(b"a held secret" in store.read(name) for name in store.files())


@stores()
@pytest.mark.parametrize(
    "fault", ["flip", *(pytest.param(it, marks=pytest.mark.long) for it in ("truncate", "delete"))]
)
def test_the_next_capture_heals_a_chunk_for_every_snapshot(store, node, cli, fault):
    publish(node("a"), first := model(*range(8)), "first")
    (name,) = chunk_files(store)
    publish(node("a"), model(*range(8)), "second")
    if fault == "delete":
        store.delete(name)
    else:
        store.write(
            name, {"flip": flipped, "truncate": lambda it: it[:-1]}[fault](store.read(name))
        )
    assert cli("verify", "first").status == 4
    with closing(next(node("b").candidates("second"))) as snapshot:
        with pytest.raises(Damaged, match="device-0"):
            read(snapshot)
        assert snapshot.confirms_damage()
        snapshot.discard()
    publish(node("b"), second := model(*range(8)), "second")
    assert (restore(node("c"), "first")[1], restore(node("d"), "second")[1]) == (first, second)
    assert cli("gc", "--unfinished-after", 0).status == cli("verify", "first").status == 0
    assert stored_chunks(store) == 8


@stores("local-sealed")
def test_damage_in_a_shared_cache_file_is_dropped_from_every_entry(store, node, tmp_path):
    publish(node("a"), model(*range(4)), "old")
    publish(node("a"), new := model(*range(4)), "new")
    path = max(cached_blobs(tmp_path / "a"), key=lambda path: path.stat().st_size)
    path.write_bytes(flipped(path.read_bytes()))
    with closing(next(node("a").candidates("new"))) as snapshot:
        with pytest.raises(Damaged):
            read(snapshot)
        snapshot.discard()
    assert restore(node("a"), "new") == ("store", new)


@stores("local-sealed")
def test_a_capture_does_not_link_to_a_damaged_cache_file(store, node, tmp_path):
    publish(node("a"), model(*range(4)), "old")
    path = max(cached_blobs(tmp_path / "a"), key=lambda path: path.stat().st_size)
    path.write_bytes(flipped(path.read_bytes()))
    publish(node("a"), new := model(*range(4)), "new")
    assert restore(node("a"), "new")[1] == new


def test_verify_finds_a_change_that_keeps_the_checksum(store, node, cli):
    publish(node("a"), model(*range(4)), "key")
    (name,) = chunk_files(store)
    store.write(name, same_checksum(store.read(name)))
    assert "does not match its addresses" in cli("verify", "key").out


@stores("local", "s3-sealed")
def test_gc_rewrites_a_mostly_dead_file_under_a_running_restore(store, node, cli):
    publish(node("a"), model(*range(16)), "old")
    publish(node("a"), new := model(3, 9, 100, 101), "new")
    with closing(next(node("b").candidates("new"))) as snapshot:
        snapshot.chunks()  # which names the file that is about to go
        planned = cli("rm", "old", "--dry-run", "--json").json["freed"]
        assert cli("rm", "old", "--json").json["freed"] == planned == 14 * stored_size() + 100
        assert stored_chunks(store) == 4
        assert read(snapshot) == new
    cli("rm", "new")
    assert store.files() == []


@stores("local", "s3")
@pytest.mark.parametrize("moment", ["before it claims", "after it looked", "while gc looks"])
def test_gc_and_a_capture_that_wants_dead_chunks(store, node, monkeypatch, moment):
    old, catalog = publish(node("a"), model(*range(8)), "old"), node("a").catalog
    draft, snapshot = finished(node("b"), new := model(*range(8)), "new")
    snapshot.close()
    catalog.remove(f"old/{old.id}")

    def then(owner, name, action):
        def both(*args):
            monkeypatch.setattr(owner, name, original)
            result = original(*args)
            action()
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, both)

    if moment == "before it claims":
        collector.collect(catalog, 3600)
    elif moment == "after it looked":
        then(writer.ChunkWriter, "_plan", lambda: collector.collect(catalog, 3600))
    else:
        then(collector._Collector, "_choose", lambda: draft.publish().wait())
        collector.collect(catalog, 3600)
    draft.publish().wait()
    assert restore(node("c"), "new")[1] == new
    assert stored_chunks(store) == 8


def test_gc_says_what_a_running_replica_keeps(store, node, cli):
    publish(node("a"), blobs := model(*range(4)), "key")
    with closing(next(node("a").candidates("key"))) as snapshot:
        assert "Freed 0 B.\nReplicas still use 1 of them." in cli("gc", "--keep", 0).out
        assert read(snapshot) == blobs
    assert cli("gc", "--json").json["freed"] == 4 * CHUNK
    assert store.files() == []


@stores("s3")
def test_a_download_that_outlasts_the_grace_period_keeps_its_snapshot(
    store, node, cli, monkeypatch
):
    manifest = publish(node("a"), blobs := model(*range(4)), "key")
    monkeypatch.setattr(download, "_USE_SECONDS", 0.05)
    with closing(next(node("b").candidates("key"))) as snapshot:
        cli("gc", "--keep", 0)
        retired = time.time()
        time.sleep(2)
        snapshot.check(manifest.blobs[:1])
        eventually(lambda: f"key/{manifest.id}/used" in store.files())
        cli("gc", "--grace", f"{time.time() - retired:.1f}s")
        assert read(snapshot) == blobs


@pytest.mark.parametrize("text", [b"ray-ckpt-chunks 3 later", b"ray-ckpt-chunks 2 cut sh"])
def test_a_map_that_cannot_be_read_keeps_every_chunk(store, node, cli, text):
    manifest = publish(node("a"), model(*range(4)), "key")
    store.write(f"key/{manifest.id}/chunks", text)
    assert "No shared chunk was deleted" in cli("gc").err
    assert stored_chunks(store) == 4
    assert cli("ls", "--json").json[0]["state"] == ("unsupported" if b"3" in text else "damaged")


@stores("local", "s3-sealed")
def test_after_a_rollback_gc_keeps_the_release_in_service(store, node, cli):
    made = [
        publish(node("a"), model(1, 2, 3, 10 + n), f"v{n}", application="chat") for n in range(3)
    ]
    publish(node("a"), model(*range(20, 24)), "other", application="code", created=1e9)
    node("b").mark_used(made[0], 30)
    cli("gc", "--keep", 2, "--grace", 0)
    listed = {it["key"]: it for it in cli("ls", "--json").json}
    assert sorted(listed) == ["other", "v0", "v2"]
    assert listed["v0"]["last_used"] > listed["v2"]["last_used"]
    assert [listed["v0"][field] for field in ("application", "own", "shared")] == [
        "chat",
        stored_size() + 100,
        3 * stored_size(),
    ]
    cli("gc", "--max-size", f"{5 * stored_size() + 200}B", "--grace", 0)
    assert [it["key"] for it in cli("ls", "--json").json] == ["v2", "v0"], "shared bytes count once"


@stores("local", "s3")
def test_a_successor_is_no_duplicate_of_what_it_replaces(store, node):
    old = publish(node("a"), model(*range(4)), "key")
    new = publish(node("b"), model(*range(4)), "key", replaces=(old.id,))
    publish(node("c"), model(*range(4)), "key", replaces=(old.id,))
    assert ids(node("d"), "key") == [new.id, old.id]


def rot(store, name):
    """Damage that leaves no trace in a listing."""
    before = (store.path / name).stat()
    store.write(name, flipped(store.read(name)))
    os.utime(store.path / name, ns=(before.st_atime_ns, before.st_mtime_ns))


@stores("local-sealed")
@pytest.mark.parametrize("found_by", ["restore", "verify"])
def test_either_copy_of_a_chunk_is_healed_where_captures_read_nothing_back(
    store, node, cli, monkeypatch, found_by
):
    must_compare = writer.ChunkWriter._must_compare
    monkeypatch.setattr(
        writer.ChunkWriter, "_must_compare", lambda w, it: not it.is_intact and must_compare(w, it)
    )
    with monkeypatch.context() as at_once:
        at_once.setattr(Directory, "entries", lambda _: [])
        made = [publish(node(key), model(*range(4)), key) for key in "ab"]
    last = max(made, key=lambda manifest: manifest.id)
    (intact,) = {store.read(name) for name in chunk_files(store)}
    rot(store, max(chunk_files(store)))
    if found_by == "verify":
        assert cli("verify", last.key).status == 4
    else:
        node("c").catalog.discard_damaged(f"{last.key}/{last.id}")
    publish(node("c"), new := model(*range(4)), "new")
    assert restore(node("d"), "new")[1] == new
    assert {store.read(name) for name in chunk_files(store)} == {intact}


def test_gc_frees_a_store_that_is_full(node, cli, small_mount, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_STORE", str(disk := small_mount("full", "12m")))
    made = [publish(node("a"), model(*range(at, at + 12)), f"old{at}") for at in (0, 100)]
    publish(node("a"), new := model(0, 1, 2, 3), "new")
    for manifest in made:
        node("a").catalog.remove(f"{manifest.key}/{manifest.id}")
    (disk / "_limbo/.DS_Store").touch()
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(12 * MIB))
    assert cli("gc", "--json").json["freed"] == 20 * CHUNK
    assert restore(node("a"), "new")[1] == new


def test_a_chunk_that_recurs_in_a_snapshot_counts_once(store, node, cli):
    publish(node("a"), model(*[1] * 8), "key")
    assert cli("ls", "--json").json[0]["own"] == CHUNK + 100
    assert cli("gc", "--max-size", "1MiB").out == "Nothing to remove.\n"


def test_a_lost_file_is_looked_for_once_however_many_snapshots_lack_it(
    store, node, cli, monkeypatch
):
    for number in range(8):
        publish(node("a"), model(*range(4)), f"key{number}")
    store.delete(*chunk_files(store))
    looks, entries = [], Directory.entries
    monkeypatch.setattr(Directory, "entries", lambda it: looks.append(1) or entries(it))
    assert {it["state"] for it in cli("ls", "--json").json} == {"damaged"}
    assert len(looks) < 8


@stores("local-sealed")
def test_a_store_that_is_not_mounted_empties_no_cache(store, node, tmp_path):
    manifest = publish(node("a"), blobs := model(*range(4)), "key")
    store.path.rename(tmp_path / "elsewhere")
    node("a").mark_used(manifest, 30)
    assert restore(node("a"), "key")[1] == blobs


@stores()
def test_one_gc_frees_a_file_without_an_index_once_its_chunks_have_a_copy(store, node):
    publish(node("a"), first := model(*range(4)), "first")
    (name,) = chunk_files(store)
    store.delete(name.replace(".blob", ".index"))
    assert collector.collect(node("gc").catalog, 0) == 0
    publish(node("b"), model(*range(4)), "second")
    assert stored_chunks(store) == 8
    assert collector.collect(node("gc").catalog, 0) == 4 * stored_size()
    assert name not in chunk_files(store)
    assert restore(node("c"), "first")[1] == first
