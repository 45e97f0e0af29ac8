"""Which ring reads a disk fastest: the transfer engine alone, against the disk's own rate.

    scripts/loopback.py .venv/bin/python -m benchmarks.disk_ring --folder /mnt/nvme --json ring.json

A shared disk's rate drifts, so the shapes take turns, and plain direct reads of the same files are
timed between every two loads. A load's share is against the mean of those before and after it.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.disk import direct_rate, evict
from benchmarks.transfer import MIB, Trial, Tuning
from ray_ckpt.bench import bare
from ray_ckpt.bench.measure import describe_host
from ray_ckpt.gpu import host

SHAPES: dict[str, Tuning] = {
    "default": {},
    "reads of 1 MiB": {"disk_part_size": MIB},
    "reads of 1 MiB, 32 threads": {"disk_part_size": MIB, "threads": 32},
    "32 slots": {"slots": 32},
    "32 slots, 32 threads": {"slots": 32, "threads": 32},
}


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def create(self, name: str) -> int:
        return os.open(self.folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def sweep(trial: Trial, folder: Path, runs: int) -> dict[str, list[dict[str, float]]]:
    paths = sorted(folder.iterdir())
    evict(folder)
    threads = max((4, 16, 32), key=lambda count: direct_rate(paths, count))
    before = direct_rate(paths, threads)
    each: dict[str, list[dict[str, float]]] = {name: [] for name in SHAPES}
    for name, tuning in list(SHAPES.items()) * runs:
        evict(folder)
        rate, after = trial.load(tuning), direct_rate(paths, threads)
        if rate is not None:
            each[name].append({"rate": rate, "share": rate / statistics.mean((before, after))})
        before = after
    return each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True, help="on the disk to measure")
    parser.add_argument("--gb", type=float, default=8, help="size of the weights")
    parser.add_argument("--runs", type=int, default=3, help="loads with each shape")
    parser.add_argument("--case-seconds", type=float, default=60, help="time limit of a load")
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")
    parser.add_argument("--json", type=Path, help="write the results here too")
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(dir=args.folder) as name,
        bare.started(args.model, int(args.gb * 1e9), host.preload(os.environ)) as tree,
    ):
        trial = Trial(tree, args.case_seconds)
        trial.save(Files(Path(name)), {})
        each = sweep(trial, Path(name), args.runs)
        trial.restore()
    for shape, loads in each.items():
        print(f"{shape}:", " ".join(f"{load['share']:.0%}" for load in loads) or "failed")
    if args.json:
        args.json.write_text(json.dumps({"host": describe_host(), "shapes": each}, indent=1))


if __name__ == "__main__":
    main()
