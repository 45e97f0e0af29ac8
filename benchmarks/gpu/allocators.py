"""Restore, wake and throughput with each way to allocate GPU memory, under `ray-ckpt launch`.

Each way has a small server with the same amount of random weights: weights_server.py, or for C
weights_server.cu, which needs nvcc. Its results must equal those of a normal start. A restore is
timed from the command, and a wake from its call, each until the first result.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report, add_time_limit
from benchmarks.servers.any_command import Command
from benchmarks.servers.served_model import chosen_steps
from benchmarks.shared import Results

FIRST_PORT = 28100
MATRIX_SIZE = 64 << 20
STEPS = ("capture", "measure")
WAYS = {  # the framework, and its variables
    "torch": ("torch", {}),
    "expandable-segments": ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "malloc-async": ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "cupy": ("cupy", {}),
    "jax": ("jax", {}),
    "static-runtime": ("c", {}),
}


def server_for(way: str, args: argparse.Namespace) -> Command:
    framework, env = WAYS[way]
    source = Path(__file__).with_name("weights_server.py")
    program = [sys.executable, "-P", str(source), framework]
    if framework == "c":
        program = [str(args.work.resolve() / "weights_server")]
        if not Path(program[0]).exists():
            nvcc = ["nvcc", "-O2", "-arch=native", "--cudart=static"]
            subprocess.run([*nvcc, "-o", program[0], source.with_suffix(".cu")], check=True)
    port = FIRST_PORT + list(WAYS).index(way)
    return Command(
        way,
        [*program, str(round(args.gib * 2**30 / MATRIX_SIZE)), str(port)],
        port,
        env,
        args,
        first_request=("/result", None),
        sample=lambda server: sum(server.call("/result")),
        rate=lambda server: server.call("/rate")[0],
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--work", type=Path, required=True, help="a folder for the logs and the C program")
    add("--store", type=Path, help="a folder for the snapshots, best in RAM (default: --work)")
    add("--gib", type=float, default=8, help="size of the weights")
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--steps", default=",".join(STEPS))
    add("--runs", type=int, default=5)
    add("--rounds", type=int, default=9, help="of the throughput measurement")
    add("--step-limit", type=float, default=120, help="seconds that one server may run")
    add_time_limit(parser)


def run(args: argparse.Namespace) -> Results:
    steps = chosen_steps(args.steps, STEPS)
    args.work.mkdir(parents=True, exist_ok=True)
    report = Report(args)
    for way in args.ways:
        with report.guarded():
            server = server_for(way, args)
            if "capture" in steps:
                server.capture()
            if "measure" in steps:
                report.add({way: server.measure()})
    return report.results
