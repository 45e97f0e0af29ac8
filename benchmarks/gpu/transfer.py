"""The transfer engine alone, on a GPU: no CRIU and no store.

It saves a process that has weights and a CUDA graph, brings it back and compares its results.
It does so with files on huge pages and on small ones.
"""

import argparse
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.shared import Results
from ray_ckpt.bench import bare, link
from ray_ckpt.bench.measure import LOADING
from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import devices
from ray_ckpt.gpu.capture import save
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.sleep import RamFiles
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import libc
from ray_ckpt.snapshot.blobs import BlobSink, OpenBlobs
from ray_ckpt.timing import Phases


class Memfds:
    """Files on small pages, as in a tmpfs that was mounted without options."""

    def create(self, name: str) -> int:
        return libc.memfd_create(name)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise CheckpointError(f"no result after {seconds:g} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Trial:
    def __init__(self, tree: Tree, seconds: float) -> None:
        self.tree = tree
        self.seconds = seconds
        self.expected = bare.call(tree, "infer")
        self.rows: list[dict[str, Any]] = []

    def save(self, sink: BlobSink) -> None:
        self.files = OpenBlobs(sink)
        phases = Phases()
        with time_limit(3 * self.seconds):
            device, self.blobs = save([self.tree.main], self.files, os.environ, phases, pack=True)
        if device is None:
            raise SystemExit("The model does not use a GPU.")
        self.device = device
        self.record(f"save to {type(sink).__name__}", phases, "gpu.save")

    def load_alone(self) -> None:
        phases = Phases()
        with closing(Loader(os.environ)) as loader, time_limit(self.seconds):
            loader.load(self.device, self.blobs, self.files, phases)
            loader.wait()
            self.record("load", phases, *LOADING)

    def restore(self) -> None:
        phases = Phases()
        with closing(Loader(os.environ)) as loader, time_limit(2 * self.seconds):
            loader.load(self.device, self.blobs, self.files, phases)
            loader.attach([self.tree.main], phases)
            with phases("first result"):
                self.check(bare.call(self.tree, "infer") == self.expected, "the result changed")
            self.record("restore", phases, *LOADING)
        self.files.close()

    def check(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise SystemExit(f"WRONG: {otherwise}")

    def record(self, case: str, phases: Phases, *counted: str) -> None:
        seconds = {name.removeprefix("gpu."): value for name, value in phases.report().items()}
        del seconds["other"]
        rate = sum(len(blob.stored_sizes()) * blob.chunk_size for blob in self.blobs) / sum(
            phases.report()[name] for name in counted
        )
        self.rows.append({"case": case, "rate": rate, "seconds": seconds})
        details = " ".join(f"{name} {value:.3f}" for name, value in seconds.items())
        print(f"{rate / 1e9:5.1f} GB/s  {case}: {details}", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gb", type=float, default=16, help="size of the weights")
    parser.add_argument("--case-seconds", type=float, default=10, help="time limit of a case")
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")


def run(args: argparse.Namespace) -> Results:
    gpus = devices.Devices(os.environ)
    idle = gpus.free()[0]
    up, down = link.rates()
    print(f"pinned copy: {up / 1e9:.1f} GB/s to the GPU, {down / 1e9:.1f} GB/s from it", flush=True)

    def used(when: str) -> None:
        time.sleep(0.5)
        print(f"GPU memory {when}: {(idle - gpus.free()[0]) >> 20} MiB", flush=True)

    with bare.started(args.model, int(args.gb * 1e9), devices.preload(os.environ)) as tree:
        trial = Trial(tree, args.case_seconds)
        used("cold")
        trial.save(RamFiles())
        print(trial.device.facts(), [process.driver_memory for process in trial.device.processes])
        used("saved")
        trial.restore()
        used("restored")
        trial.check(bare.call(tree, "allocates"), "new allocations do not work")

        for sink in (RamFiles(), Memfds()):
            trial.save(sink)
            trial.load_alone()
            trial.restore()
        used(f"after freeing {bare.call(tree, 'drop_half') >> 20} MiB")
    used("after shutdown")
    return {"pinned_up": up, "pinned_down": down, "cases": trial.rows}
