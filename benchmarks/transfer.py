"""The transfer engine alone, on a GPU: no CRIU and no store.

    scripts/loopback.py .venv/bin/python benchmarks/transfer.py --gb 16 --json transfer.json

It parks a process that holds weights and a CUDA graph, brings it back and compares its results.
Then it loads the same files with other thread counts and slot sizes.
"""

import argparse
import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ray_ckpt.bench import bare, link
from ray_ckpt.bench.measure import LOADING
from ray_ckpt.engine.tree import Tree
from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import host, limits
from ray_ckpt.gpu.capture import park
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.gpu.suspend import RamFiles
from ray_ckpt.snapshot.blobs import BlobSink, OpenBlobs
from ray_ckpt.timing import Phases

MIB = 1 << 20
Tuning = dict[str, int]
LOADS: list[Tuning] = [
    {},
    *({"slot_size": mib * MIB, "slots": n} for mib, n in ((2, 24), (4, 12), (8, 8), (16, 4))),
    *({"part_size": size} for size in (MIB // 2, 2 * MIB)),
    *({"threads": n} for n in (16, 12, 8, 4, 2)),
]
SAVES: list[Tuning] = [{"threads": 8}, {"threads": 2}]


class Memfds:
    """Files on small pages, as in a tmpfs that was mounted without options."""

    def create(self, name: str) -> int:
        return os.memfd_create(name)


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
        self.tree, self.seconds = tree, seconds
        self.expected = bare.call(tree, "infer")
        self.rows: list[dict[str, Any]] = []

    def save(self, sink: BlobSink, tuning: Tuning) -> None:
        self.files, phases = OpenBlobs(sink), Phases()
        with time_limit(3 * self.seconds):
            device, self.blobs = park(
                [self.tree.main], self.files, os.environ, phases, tuning=tuning
            )
        if device is None:
            raise SystemExit("The model does not use a GPU.")
        self.device = device
        self.record(f"save to {type(sink).__name__} {tuning}", phases, "gpu.save")

    def load(self, tuning: Tuning) -> None:
        phases = Phases()
        try:
            with closing(Loader(os.environ, tuning)) as loader, time_limit(self.seconds):
                loader.load(self.device, self.blobs, self.files, phases)
                loader.wait()
                self.record(f"load {tuning}", phases, *LOADING)
        except CheckpointError as error:
            print(f"load {tuning}: {error}", flush=True)

    def restore(self) -> None:
        phases = Phases()
        with closing(Loader(os.environ)) as loader, time_limit(2 * self.seconds):
            loader.load(self.device, self.blobs, self.files, phases)
            loader.attach([self.tree.main], phases)
            with phases("first result"):
                self.check(bare.call(self.tree, "infer") == self.expected, "the result changed")
            self.record("restore", phases, *LOADING)
        self.files.close()

    def check(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise SystemExit(f"WRONG: {otherwise}")

    def record(self, case: str, phases: Phases, *counted: str) -> None:
        seconds = {name.removeprefix("gpu."): value for name, value in phases.report().items()}
        del seconds["other"]
        rate = sum(blob.size for blob in self.blobs) / sum(
            phases.report()[name] for name in counted
        )
        self.rows.append({"case": case, "rate": rate, "seconds": seconds})
        details = " ".join(f"{name} {value:.3f}" for name, value in seconds.items())
        print(f"{rate / 1e9:5.1f} GB/s  {case}: {details}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=16, help="size of the weights")
    parser.add_argument("--seconds", type=float, default=60, help="start no case after this")
    parser.add_argument("--case-seconds", type=float, default=10, help="time limit of a case")
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")
    parser.add_argument("--json", type=Path, help="write the results here too")
    args = parser.parse_args()

    began, gpus = time.monotonic(), host.Host(os.environ)
    print(
        f"{host.facts(os.environ)}, {limits.cores()} cores; NVML {time.monotonic() - began:.3f} s"
    )
    idle, (up, down) = gpus.free()[0], link.rates()
    print(f"pinned copy: {up / 1e9:.1f} GB/s to the GPU, {down / 1e9:.1f} GB/s from it", flush=True)

    def used(when: str) -> None:
        time.sleep(0.5)
        print(f"GPU memory {when}: {(idle - gpus.free()[0]) >> 20} MiB", flush=True)

    def in_time() -> bool:
        return time.monotonic() - began < float(args.seconds)

    with bare.started(args.model, int(args.gb * 1e9), host.preload(os.environ)) as tree:
        trial = Trial(tree, args.case_seconds)
        used("cold")
        trial.save(RamFiles(), {})
        print(trial.device.facts(), [process.driver_memory for process in trial.device.processes])
        used("parked")
        trial.restore()
        used("restored")
        trial.check(bare.call(tree, "allocates"), "new allocations do not work")

        trial.save(RamFiles(), {})
        for tuning in filter(lambda _: in_time(), LOADS):
            trial.load(tuning)
        trial.restore()
        saves: list[tuple[BlobSink, Tuning]] = [(Memfds(), {}), *((RamFiles(), t) for t in SAVES)]
        for sink, tuning in filter(lambda _: in_time(), saves):
            trial.save(sink, tuning)
            trial.restore()
        used(f"after freeing {bare.call(tree, 'drop_half') >> 20} MiB")
    used("after shutdown")
    if args.json:
        results = {"host": host.facts(os.environ), "pinned_up": up, "pinned_down": down}
        args.json.write_text(json.dumps(results | {"cases": trial.rows}, indent=1))


if __name__ == "__main__":
    main()
