"""Sleep and wake in three ways: by the driver alone, under `ray-ckpt run`, and as an Engine.

Each time is that of the call, without the start of a command. The first cycle, in which
`ray-ckpt run` allocates its staging buffer, is reported beside the medians of the later ones.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.shared import Results
from ray_ckpt import Engine
from ray_ckpt.bench import bare
from ray_ckpt.bench.measure import Gpu, default_folder
from ray_ckpt.gpu.any_program import Program
from ray_ckpt.gpu.sleep_plan import ASLEEP
from ray_ckpt.gpu.staging import run_environment

Step = Callable[[], object]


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


def by_pid(args: argparse.Namespace, env: Mapping[str, str], gpu: Gpu) -> dict[str, Any]:
    with bare.started(args.model, args.size, [], env) as tree:
        program = Program(tree.main.pid)
        return cycle(
            lambda: program.sleep(ASLEEP, 30),
            program.wake,
            lambda: bare.call(tree, "infer"),
            gpu,
            args.runs,
        )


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
    parser.add_argument("--folder", help="for Engine's snapshot")
    parser.add_argument("--model", default="ray_ckpt.bench.model:Weights")


def run(args: argparse.Namespace) -> Results:
    args.size = int(args.gib * 2**30)
    gpu = Gpu()

    ways: dict[str, dict[str, Any]] = {}
    for name, measure in {
        "driver alone": lambda: by_pid(args, {}, gpu),
        "ray-ckpt run": lambda: by_pid(args, run_environment(os.environ), gpu),
        "Engine": lambda: by_engine(args, gpu),
    }.items():
        way = ways[name] = measure()
        way["speedup"] = ways["driver alone"]["both"] / way["both"]
        print(f"{name}:", " ".join(f"{key} {value:.2f}" for key, value in way.items()), flush=True)
    return {"weights": args.size, "ways": ways}
