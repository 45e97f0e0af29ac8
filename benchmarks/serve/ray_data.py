"""The throughput of a Ray Data job with large batches, with and without @checkpointable.

Each job maps batches from the object store with one actor. It is timed inside that actor, from its
first timed batch to its last, so starts are left out. Decorated and undecorated jobs take turns.

    embed   A small network in NumPy makes a vector of each row, and the batch is dropped.
    same    The batch is returned as it is.
    double  A new array as large as the batch is returned.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import numpy

from benchmarks.shared import Results, prepare_local_servers, say
from ray_ckpt import CheckpointMixin, checkpointable

WORK = ("embed", "same", "double")
_WIDTH = 4096  # numbers in a row
_BLOCKS = 8  # different blocks in the object store, which a job reads again and again
_UNTIMED = 10  # batches at the start of each job


class Work(CheckpointMixin):
    def __init__(self, work: str) -> None:
        self.work = work
        random = numpy.random.default_rng(0)
        shapes = [(_WIDTH, 1024), (1024, 1024), (1024, 384)]
        self.layers = [random.standard_normal(it, dtype="float32") / 64 for it in shapes]

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        data = batch["data"]
        if self.work == "embed":
            for layer in self.layers:
                data = numpy.tanh(data @ layer)
        elif self.work == "double":
            data = data * 2
        in_engine = self.checkpoint_info.origin != "cold"
        rows = len(data)
        facts = {"time": numpy.full(rows, time.time()), "in_engine": numpy.full(rows, in_engine)}
        return {"data": data, **facts}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--mib", type=int, default=16, help="the size of a batch")
    parser.add_argument("--batches", type=int, default=100, help="timed batches in each job")
    parser.add_argument("--repeats", type=int, default=5, help="pairs of jobs for each work")


def run(args: argparse.Namespace) -> Results:
    prepare_local_servers()
    import ray

    from tests.support.ray_cluster import cluster

    results: Results = {"batch_mib": args.mib}
    store = {"object_store_memory": max(2 << 30, 128 * args.mib << 20)}
    with tempfile.TemporaryDirectory() as folder, cluster(folder, http=False, **store):
        ray.data.DataContext.get_current().enable_progress_bars = False
        rows = (args.mib << 20) // (4 * _WIDTH)
        random = numpy.random.default_rng(1)
        arrays = [random.random((rows, _WIDTH), dtype="float32") for _ in range(_BLOCKS)]
        blocks = ray.data.from_numpy(arrays).to_arrow_refs()
        blocks = [blocks[at % _BLOCKS] for at in range(_UNTIMED + args.batches + 1)]
        for work in args.work:
            results[work] = _compare(blocks, work, args.repeats)
    return results


def _compare(blocks: list[Any], work: str, repeats: int) -> Results:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for repeat in range(repeats):
        for decorated in (False, True) if repeat % 2 else (True, False):
            rates[decorated].append(_batches_per_second(blocks, work, decorated))
        say(f"{work}: {rates[True][-1]:.1f} batches/s decorated, {rates[False][-1]:.1f} not")
    ratios = [ours / plain for ours, plain in zip(rates[True], rates[False], strict=True)]
    return {
        "undecorated_batches_per_s": round(statistics.median(rates[False]), 1),
        "decorated_batches_per_s": round(statistics.median(rates[True]), 1),
        "median_ratio": round(statistics.median(ratios), 3),
        "ratios": [round(ratio, 3) for ratio in ratios],
    }


def _batches_per_second(blocks: list[Any], work: str, decorated: bool) -> float:
    import ray

    mapped = ray.data.from_arrow_refs(blocks).map_batches(
        checkpointable(Work) if decorated else Work,
        fn_constructor_args=[work],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    times = []
    for table in mapped.iter_batches(batch_size=None, batch_format="pyarrow"):
        if table["in_engine"][0].as_py() != decorated:
            raise RuntimeError("The decorated job ran without a snapshot.")
        times.append(table["time"][0].as_py())
    timed = sorted(times)[_UNTIMED:]
    return (len(timed) - 1) / (timed[-1] - timed[0])
