"""Captures, restores, removals and collections at once, in processes that are killed at random."""

import multiprocessing
import os
import random
import time
import traceback
from collections import Counter
from contextlib import closing
from multiprocessing.connection import wait

import pytest

from ray_ckpt.errors import StoreError
from ray_ckpt.store import garbage, inventory
from ray_ckpt.store.chunks import writer
from ray_ckpt.store.chunks.directory import places
from ray_ckpt.store.repository import Repository
from ray_ckpt.store.verify import find_problems
from tests.support.snapshots import CHUNK, publish, read

KEYS = [f"key{number}" for number in range(6)]
WORKERS = 4


def blobs_of(seed):
    """Models that have some chunks and held files in common."""
    chance = random.Random(seed)
    first = chance.randrange(20)
    chunks = [chunk if chance.random() < 0.85 else seed for chunk in range(first, first + 6)]
    return {
        "image": chance.randbytes(100),
        "device-0": b"".join(random.Random(chunk).randbytes(CHUNK) for chunk in chunks),
        "files-0": random.Random(-chance.randrange(3)).randbytes(4 * CHUNK),
    }


def capture(repository, chance):
    seed = chance.randrange(100, 1 << 30)
    inputs = str(chance.randrange(3))  # so that some are duplicates
    publish(
        repository, blobs_of(seed), chance.choice(KEYS), facts={"seed": seed}, inputs_digest=inputs
    )


def restore(repository, chance):
    for snapshot in repository.candidates(chance.choice(KEYS)):
        manifest = snapshot.manifest
        with closing(snapshot):
            time.sleep(chance.random() / 20)
            try:
                assert read(snapshot) == blobs_of(manifest.facts["seed"])
            except StoreError as error:  # rm ends a download
                assert snapshot.tier == "store" and "was removed" in str(error)
        if chance.random() < 0.5:
            repository.forget(manifest.key, manifest.id)


def remove(repository, chance):
    items = inventory.list_items(
        repository.catalog, repository.catalog.folders(chance.choice(KEYS))
    )
    removals = [
        garbage.Removal(item, "delete", "requested") for item in items if item.state == "ready"
    ]
    garbage.carry_out(repository.catalog, removals[:1], garbage.Policy(), dry_run=False)


def collect(repository, chance, **limits):
    # What killed workers leave is collected during the run too, so the store stays small.
    limits = limits or {"keep": chance.randrange(3, 9), "grace": 1, "unfinished_after": 30}
    policy = garbage.Policy(**limits)
    items, in_place = inventory.list_items(repository.catalog), repository.location.is_local
    assert [item.problem for item in items if item.state == "damaged"] == []
    removals = garbage.plan(items, policy, lambda _: {}, in_place=in_place)
    assert garbage.carry_out(repository.catalog, removals, policy, dry_run=False).problem is None


def work(connection, environment, caches):
    os.environ.clear()
    os.environ.update(environment)
    writer.SHARD_SIZE = 3 * CHUNK
    repositories = []
    for cache in caches:
        os.environ["RAY_CKPT_CACHE_DIR"] = cache
        repositories.append(Repository(os.environ["RAY_CKPT_STORE"]))
        repositories[-1].store.catalog = repositories[0].catalog  # an S3 client is slow to make
    connection.send(None)
    while True:
        operation, seed = connection.recv()
        chance = random.Random(seed)
        try:
            operation(chance.choice(repositories), chance)
            connection.send(None)
        except Exception:
            connection.send(traceback.format_exc())


def run(count, seed, caches, now_and_then):
    """Returns how often each thing happened."""
    context, chance = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload([__name__, "s3fs"])
    workers, seen, seconds = {}, Counter(), 0.1

    def start():
        ours, theirs = context.Pipe()
        workers[ours] = context.Process(target=work, args=(theirs, dict(os.environ), caches))
        workers[ours].start()
        theirs.close()

    def end(connection):
        workers[connection].kill()
        workers.pop(connection).join()
        connection.close()

    for _ in range(WORKERS):
        start()
    began = {}
    try:
        while workers:
            connection = wait(workers, 120)[0]
            assert (failure := connection.recv()) is None, failure
            seconds += (time.monotonic() - began.get(connection, time.monotonic()) - seconds) / 10
            if seen.total() - seen["killed"] >= count:
                end(connection)
                continue
            (operation,) = chance.choices([capture, restore, remove, collect], [4, 3, 1, 2])
            connection.send((operation, chance.random()))
            began[connection] = time.monotonic()
            seen[operation.__name__] += 1
            if seen.total() % 25 == 0:
                now_and_then()
            if chance.random() < 0.15 and not connection.poll(chance.random() * seconds):
                seen["killed"] += 1
                end(connection)
                start()
    finally:
        for connection in list(workers):
            end(connection)
    return seen


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("store", "count"),
    [
        ("local", 100),
        pytest.param("local", 2000, marks=pytest.mark.long),
        pytest.param("s3-sealed", 2000, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
    indirect=["store"],
)
def test_every_listed_snapshot_restores_and_no_garbage_stays(store, node, tmp_path, count):
    caches = [str(tmp_path / name) for name in "ab"]
    print(seen := run(count, count, caches, getattr(store, "drop_emptied_folders", list)))
    assert seen["killed"] or count <= 100

    repository, catalog = node("fresh"), node("fresh").catalog
    for _ in range(2):  # the second takes what a killed gc had kept
        collect(repository, None, grace=0, unfinished_after=0)
    items, needed = inventory.list_items(catalog), {}
    assert {item.state for item in items} == {"ready"}
    for item in items:
        assert find_problems(repository, item.folder) == []
        needed |= inventory.chunk_sizes(catalog, item)
    for key in KEYS:
        for snapshot in repository.candidates(key):
            with closing(snapshot):
                assert read(snapshot) == blobs_of(snapshot.manifest.facts["seed"])
    live = Counter()
    for chunk in places(entries := catalog.chunks.entries(), needed).values():
        live[chunk.file.name] += chunk.size
    assert [it.name for it in entries if it.retired or 2 * live[it.name] < max(it.size, 1)] == []

    collect(repository, None, keep=0, grace=0, unfinished_after=0)
    assert store.files() == []
    assert getattr(store, "open_uploads", list)() == []
