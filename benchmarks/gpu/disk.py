"""A restore from a snapshot on disk that is not in the page cache, against the disk's own rate.

The disk's rate is that of plain direct reads of the same files, by the best of 4, 16 and 32
threads and of blocks of 1 and 4 MiB. A shared disk's rate drifts, so it is measured anew just
before each restore.
"""

import argparse
import mmap
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.shared import Results
from ray_ckpt.bench.measure import LOADING, Gpu, median_phases
from ray_ckpt.bench.trial import Setup, Trial
from ray_ckpt.node import libc

WAYS = [(threads, mib << 20) for threads in (4, 16, 32) for mib in (1, 4)]
SAMPLE = 48 << 20  # bytes read from each file to find the fastest of the WAYS


def evict(store: Path) -> None:
    for path in filter(Path.is_file, store.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_directly(block: int, most: int, path: Path) -> int:
    # The buffer is on huge pages, because a virtual disk can lose half its rate with small ones.
    with mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(libc.MADV_HUGEPAGE)
        with (
            open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file,
            memoryview(memory)[:block] as buffer,
        ):
            return sum(islice(iter(lambda: file.readinto(buffer), 0), most // block))


def direct_rate(paths: list[Path], threads: int, block: int, most: int = sys.maxsize) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        size = sum(pool.map(partial(read_directly, block, most), paths))
        return size / (time.perf_counter() - began)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", required=True, help="on the disk to measure")
    parser.add_argument("--gb", type=float, default=12, help="size of the weights")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")


def run(args: argparse.Namespace) -> Results:
    gpu = Gpu()
    trials = []
    rates = []
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        store = Path(name)
        setup = Setup(args.model, int(args.gb * 1e9), os.path.abspath(name))
        with closing(Trial(setup, "auto")) as captured:
            pass
        blobs = sorted(store.glob("_chunks/*-device-*.blob"))
        on_gpu, size = (sum(p.stat().st_size for p in some) for some in (blobs, store.rglob("*")))
        evict(store)
        threads, block = max(WAYS, key=lambda way: direct_rate(blobs, *way, SAMPLE))
        for _ in range(args.runs):
            gpu.used()
            evict(store)
            rates.append(direct_rate(blobs, threads, block))
            with closing(Trial(setup, "require")) as trial:
                trials.append(trial)
            if trial.result != captured.result:
                raise SystemExit("The result changed.")
    each = [
        {
            "seconds": trial.seconds,
            "disk_rate": rate,
            "share_of_disk_from_command": size / trial.seconds / rate,
            # The process image is read from the same disk meanwhile.
            "share_of_disk_while_loading": on_gpu / sum(trial.phases[n] for n in LOADING) / rate,
        }
        for trial, rate in zip(trials, rates, strict=True)
    ]
    return {
        "snapshot": size,
        "plain_reads": {"threads": threads, "block": block},
        **median_phases(each),
        "phases": median_phases(trial.phases for trial in trials),
        "each": each,
    }
