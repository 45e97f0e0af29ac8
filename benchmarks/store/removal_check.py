"""What it costs a start from the node cache to ask S3 whether the snapshot was removed.

Each run is a new process that restores a small class and calls it once. The ways take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.shared import Results, prepare_local_servers
from ray_ckpt.store import layout
from tests.support import s3

_START = """
import sys, time
from ray_ckpt import Engine
from ray_ckpt.store.cache.node_cache import Cache

if sys.argv[1] == "not asking":
    Cache.is_uploading = lambda *_: True
began = time.perf_counter()
with Engine.start("collections:Counter", mode=sys.argv[2]) as engine:
    engine.call("total")
    print(time.perf_counter() - began)
"""
_WAYS = ("not asking", "the saved request", "the S3 client", "a store that is silent")


def start(way: str, mode: str = "require") -> float:
    return float(subprocess.check_output([sys.executable, "-c", _START, way, mode]))


def compare(bucket: Any, cache: Path, runs: int) -> dict[str, list[float]]:
    start("the saved request", mode="auto")
    seconds: dict[str, list[float]] = {way: [] for way in _WAYS}
    for run in range(runs):
        for way in _WAYS if run == 0 else _WAYS[:-1]:
            bucket.relay.state = "stalled" if way == "a store that is silent" else "up"
            if way == "the S3 client":  # the replica saves a new request before it ends
                next(cache.rglob(layout.HEAD_REQUEST)).unlink()
            seconds[way].append(start(way))
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--delay-ms", type=float, default=0, help="added to each request")


def run(args: argparse.Namespace) -> Results:
    prepare_local_servers()
    with closing(s3.S3Server()) as server, tempfile.TemporaryDirectory(dir="/dev/shm") as top:
        bucket = s3.Bucket(server)
        bucket.relay.on_request = lambda *_: time.sleep(args.delay_ms / 1000)
        os.environ.update(bucket.environment, RAY_CKPT_CACHE_DIR=top)
        return {
            way: {"median_ms": 1000 * statistics.median(seconds), "best_ms": 1000 * min(seconds)}
            for way, seconds in compare(bucket, Path(top), args.runs).items()
        }
