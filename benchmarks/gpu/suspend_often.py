"""Many suspends of a program whose threads allocate, free, launch and replay graphs at random.

The program is random_work.c, under `ray-ckpt run`. It never stops working, and after each resume
all its threads check all their memory.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.shared import Results
from ray_ckpt.gpu.any_program import Program
from ray_ckpt.gpu.sleep_plan import ASLEEP, STANDBY

UNDER_RUN = [sys.executable, "-m", "ray_ckpt.cli", "run", "--"]


def compile_program(folder: str) -> str:
    program = f"{folder}/random_work"
    places = [f"-L{path}" for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    source = Path(__file__).with_name("random_work.c")
    options = ["-O1", "-std=gnu11", "-pthread", *places, "-l:libcuda.so.1"]
    subprocess.run(["cc", "-o", program, source, *options], check=True)
    return program


@contextmanager
def answering(command: list[str]) -> Iterator[tuple[int, Callable[[], str]]]:
    """Yields a program's PID, and a function that has it print its next line."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def next_line() -> str:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit("The program has ended with an error.")
            return line

        try:
            yield process.pid, next_line
        finally:
            process.kill()


def survive(suspends: int, standbys: int, threads: int) -> Results:
    plans = [ASLEEP] * suspends + [STANDBY] * standbys
    chance = random.Random(0)
    chance.shuffle(plans)
    with (
        tempfile.TemporaryDirectory() as folder,
        answering([*UNDER_RUN, compile_program(folder), str(threads)]) as (pid, checked_steps),
    ):
        steps = int(checked_steps())
        program = Program(pid)
        for count, plan in enumerate(plans, 1):
            time.sleep(chance.uniform(0, 0.02))
            if program.sleep(plan, 30) is None or not program.wake():
                raise SystemExit("The program did not sleep.")
            steps = int(checked_steps())
            if count % 25 == 0:
                print(f"{count} sleeps, {steps} steps", flush=True)
    return {"suspends": suspends, "standbys": standbys, "threads": threads, "steps": steps}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suspends", type=int, default=500, help="that give up the CUDA context")
    parser.add_argument("--standbys", type=int, default=100, help="sleeps that keep it")
    parser.add_argument("--threads", type=int, default=4)


def run(args: argparse.Namespace) -> Results:
    return survive(args.suspends, args.standbys, args.threads)
