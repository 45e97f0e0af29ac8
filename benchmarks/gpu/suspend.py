"""Sleep and wake in three ways: by the driver alone, under `ray-ckpt run`, and as an Engine.

Each time is that of the call, without the start of a command. The first cycle, in which
`ray-ckpt run` copies all of the memory, is reported beside the medians of the later ones.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.gpu.suspend_often import UNDER_RUN, answering
from benchmarks.shared import Results
from ray_ckpt import Engine
from ray_ckpt.bench.measure import Gpu, default_folder
from ray_ckpt.gpu.any_program import Program
from ray_ckpt.gpu.sleep_plan import ASLEEP

Step = Callable[[], object]
WAYS = ["driver alone", "ray-ckpt run", "Engine"]
PROGRAM = """
import pkgutil, sys
model = pkgutil.resolve_name(sys.argv[1])(int(sys.argv[2]))
for _ in sys.stdin:
    print(model.infer(), flush=True)
"""


def cycle(suspend: Step, resume: Step, infer: Step, gpu: Gpu, runs: int) -> dict[str, Any]:
    expected = infer()
    cycles = []
    for _ in range(1 + runs):
        away = seconds(suspend)
        left = gpu.used()
        back = seconds(resume)
        cycles.append((away, back))
        # The driver's cycles are slow, and a run that is stopped should still show them.
        print(f"  suspend {away:.2f} resume {back:.2f}", flush=True)
        if infer() != expected:
            raise SystemExit("The result changed.")
        gpu.used()  # until the loader has ended
    return {
        "suspend": statistics.median(away for away, _ in cycles[1:]),
        "resume": statistics.median(back for _, back in cycles[1:]),
        "both": statistics.median(map(sum, cycles[1:])),
        "first_cycle": sum(cycles[0]),
        "gpu_memory_while_suspended": left,
    }


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def by_pid(args: argparse.Namespace, prefix: list[str], gpu: Gpu) -> dict[str, Any]:
    command = [*prefix, sys.executable, "-c", PROGRAM, args.model, str(args.size)]
    with answering(command) as (pid, infer):
        infer()  # wait until it has started CUDA
        program = Program(pid)
        return cycle(lambda: program.sleep(ASLEEP, 30), program.wake, infer, gpu, args.runs)


def by_engine(args: argparse.Namespace, gpu: Gpu) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory(dir=args.folder or default_folder(args.size)) as store,
        Engine.start(args.model, args=(args.size,), store=store) as engine,
    ):
        if engine.info.origin != "captured":
            raise SystemExit(engine.info.reason)
        return cycle(engine.suspend, engine.resume, lambda: engine.call("infer"), gpu, args.runs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gib", type=float, default=16, help="size of the weights")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--folder", help="for Engine's snapshot")
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")


def run(args: argparse.Namespace) -> Results:
    args.size = int(args.gib * 2**30)
    gpu = Gpu()

    measures = {
        "driver alone": lambda: by_pid(args, [], gpu),
        "ray-ckpt run": lambda: by_pid(args, UNDER_RUN, gpu),
        "Engine": lambda: by_engine(args, gpu),
    }
    ways: dict[str, dict[str, Any]] = {}
    for name in args.ways:
        way = ways[name] = measures[name]()
        print(f"{name}:", " ".join(f"{key} {value:.2f}" for key, value in way.items()), flush=True)
    return {"weights": args.size, "ways": ways}
