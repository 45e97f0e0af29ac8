"""What shared chunks cost and save, over many deploys. It needs no GPU.

Random bytes stand for GPU memory. Each deploy to S3 changes 0.8% of the chunks, as a change of
SGLang's flags does, but anywhere, which is the worst case for the download. After a gc it times
the last release from an empty cache. Then it times a lookup and a gc in folders of many snapshots.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec

from benchmarks.shared import Results
from benchmarks.store import s3
from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import SHARD_SIZE
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import garbage, inventory
from ray_ckpt.store.cache import contents
from ray_ckpt.store.repository import Repository

_CHANGED = 0.008
_PLAIN = ("plain: 4 threads x 64 MiB", "plain: 8 threads x 16 MiB")


def publish(repository: Repository, key: str, seeds: list[int]) -> None:
    draft, blobs = repository.draft(key, len(seeds) * CHUNK), []
    for at in range(0, len(seeds), step := SHARD_SIZE // CHUNK):
        with open(draft.create(name := f"device-{at}"), "wb", buffering=0) as file:
            file.writelines(_chunks(seeds[at : at + step]))
            sums = bulk.checksum_file(file.fileno(), 0, file.tell(), CHUNK)
            blobs.append(Blob(name, "device", file.tell(), CHUNK, sums))
    manifest = Manifest(
        key=key, id=draft.id, name="Model", created=time.time(), identity={}, inputs_digest="",
        facts={}, blobs=tuple(blobs), state=msgspec.Raw(b""), model_id="model",
    )  # fmt: skip
    draft.finish(manifest).close()
    draft.publish().wait()


def _chunks(seeds: list[int]) -> Iterable[bytes]:
    return (random.Random(seed).randbytes(CHUNK // 32) * 32 for seed in seeds)


def collect(repository: Repository, keep: int) -> None:
    policy, items = garbage.Policy(keep=keep, grace=0), inventory.list_items(repository.catalog)
    removals = garbage.plan(items, policy, lambda _: {}, in_place=False)
    garbage.carry_out(repository.catalog, removals, policy, dry_run=False)


def node(cache: str) -> Repository:
    os.environ["RAY_CKPT_CACHE_DIR"] = cache
    return Repository(s3.STORE)


def deploy(size: int, deploys: int, runs: int, folder: str) -> Results:
    chance = random.Random(0)
    seeds = list(range(size // CHUNK))
    size = len(seeds) * CHUNK
    fs = s3.client()
    stored = []
    fetched = []
    for number in range(deploys + 1):
        for at in chance.sample(range(len(seeds)), max(round(_CHANGED * len(seeds)), 1)):
            seeds[at] = chance.getrandbits(64)
        publish(node(f"{folder}/builder"), key := f"release{number}", seeds)
        with closing(next(node(f"{folder}/server").candidates(key))) as snapshot:
            snapshot.check(snapshot.manifest.blobs)
        stored.append(sum(s3.stored_blobs(fs, key).values()))
        fetched.append(contents.list_entries()[1])
    collect(node(f"{folder}/builder"), keep=1)
    kept = sum(s3.stored_blobs(fs, key).values())
    seconds = dict[str, list[float]]()
    for way in [*_PLAIN, "fetch and check"] * runs:
        s3.touch_memory(2 * size)
        result = s3.apart(s3.measure, way, key, size, parent=folder)
        seconds.setdefault(way, []).append(result["seconds"] - result["connect"])
    plain = kept / min(statistics.median(seconds[way]) for way in _PLAIN)
    ours = size / statistics.median(seconds["fetch and check"])
    return {
        "share stored and uploaded for each deploy": (stored[-1] - stored[0]) / deploys / size,
        "share added to a node cache for each deploy": (fetched[-1] - fetched[0]) / deploys / size,
        "store after gc, against one release": kept / size,
        "GB a second, fetched and checked": ours / 1e9,
        "GB a second, plain download": plain / 1e9,
    }


def scale(count: int, folder: str) -> Results:
    repository, lookups = Repository(f"{folder}/{count}"), []
    for number in range(count):
        publish(repository, f"key{number}", [0, number])
    for _ in range(200):
        began = time.perf_counter()
        next(Repository(repository.location.url).candidates("key0")).close()
        lookups.append(time.perf_counter() - began)
    began = time.perf_counter()
    collect(Repository(repository.location.url), keep=count // 2)
    return {"gc_s": time.perf_counter() - began, "lookup_ms": statistics.median(lookups) * 1000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gb", type=float, default=2)
    parser.add_argument("--deploys", type=int, default=20)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--snapshots", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--folder", type=Path, default="/dev/shm", help="for all files")


def run(args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, s3.s3_server(folder):
        results = (
            deploy(int(args.gb * 1e9), args.deploys, args.runs, folder) if args.deploys else {}
        )
        return results | {f"{count} snapshots": scale(count, folder) for count in args.snapshots}
