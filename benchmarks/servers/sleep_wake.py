"""SGLang or vLLM put to sleep in place, and woken until it gives its first token.

Run it with the server's own Python. Without a GPU, give --shape tiny to see that it runs.

  build    Capture a snapshot, unless the store has one.
  times    Time a sleep and a wake, first with the CUDA context kept and then with nothing left on
           the GPU. After each wake, the tokens must be those of a normal launch.
  cycles   Sleep and wake under load, and replace the weights in place now and then.
  standby  Start without a snapshot, and sleep and wake under load with the contexts kept. It runs
           by itself, and is the only step for several --ranks. Its normal launch runs at the same
           time, so give --small on a GPU.

In `times` and `cycles`, a sleep keeps no conversations.
`ray-ckpt suspend` and `resume` run inside this process, so no time includes the start of Python.
Each time is the median of the cycles that follow a first one.
"""

import argparse
import math
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import typer

from benchmarks.report import Report, add_time_limit
from benchmarks.servers import served_model, standby
from benchmarks.servers.kinds import KINDS, prompts
from benchmarks.servers.process import ON_GPU, Server, gpu_mib
from benchmarks.servers.served_model import SAMPLE_TOKENS
from benchmarks.shared import Results, early_and_late, medians, say
from ray_ckpt.cli.main import app

STEPS = ("build", "times", "cycles")
_PROMPT_TOKENS = 2048 if ON_GPU else 256
_RAY_CKPT = typer.main.get_command(app)


def _sleep(server: Server, keep_context: bool) -> None:
    flags = ["--conversation-ram=0", *["--keep-context"] * keep_context]
    _RAY_CKPT.main(["suspend", str(server.pid), "--timeout=60", *flags], standalone_mode=False)


def _wake(server: Server) -> None:
    _RAY_CKPT.main(["resume", str(server.pid)], standalone_mode=False)


class Steps:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = served_model.ServedModel(args.server, args)
        self.kind = self.model.kind
        self.random = random.Random(0)

    def build(self) -> Results:
        return {"seconds": self.model.capture("capture", self.model.fast_command("create"))}

    def times(self) -> Results:
        expected = self.model.reference()["sample"]
        with self._restored() as server:
            return {
                "context kept": self._time(server, expected, keep_context=True),
                "nothing left": self._time(server, expected, keep_context=False),
            }

    def cycles(self) -> Results:
        other = served_model.generated_weights(self.args, 2, self.model.python, self.model.env)
        folders = [self.model.weights, other]
        usage = []
        expected = {}
        with self._restored() as server, ThreadPoolExecutor() as threads:
            for cycle in range(self.args.cycles):
                weights = folders[cycle // self.args.change_every % 2]
                if cycle % self.args.change_every == 0:
                    if cycle:
                        self.kind.replace_weights(server, weights)
                    expected.setdefault(weights, self.model.sample(server))
                running = threads.submit(self._load, server, 16, 64, SAMPLE_TOKENS)
                time.sleep(self.random.uniform(0, 0.05))
                _sleep(server, keep_context=cycle % 5 > 0)
                waiting = threads.submit(self._load, server, 4, 64, SAMPLE_TOKENS)
                _wake(server)
                if running.result() + waiting.result() != 20 * SAMPLE_TOKENS:
                    raise SystemExit(f"WRONG: a request was cut short in cycle {cycle}.")
                if self.model.sample(server) != expected[weights]:
                    raise SystemExit(f"WRONG: the tokens changed in cycle {cycle}.")
                usage.append((gpu_mib(), *server.usage()))
        if len(expected) == 2 and expected[folders[0]] == expected[folders[1]]:
            raise SystemExit("WRONG: the new weights gave the old tokens.")
        return early_and_late(("GPU MiB", "host MiB", "descriptors"), usage)

    def _time(self, server: Server, expected: object, keep_context: bool) -> Results:
        rows = []
        for run in range(1 + self.args.runs):
            fills = keep_context and 0 < run <= self.args.fills
            count = math.ceil(self.kind.cache_tokens(server) / _PROMPT_TOKENS) if fills else 8
            self._load(server, count, _PROMPT_TOKENS, 2)
            began = time.perf_counter()
            _sleep(server, keep_context)
            to_sleep = time.perf_counter() - began
            time.sleep(1)
            left = gpu_mib()
            began = time.perf_counter()
            _wake(server)
            server.call(*self.kind.first_request)
            rows.append((to_sleep, time.perf_counter() - began, left))
            line = "  sleep {:.3f} s, to the first token {:.3f} s, {} MiB left".format(*rows[-1])
            say(f"{line}, after a full KV cache" if fills else line)
            if self.model.sample(server) != expected:
                raise SystemExit("WRONG: the tokens after a wake are not a normal launch's.")
        return medians(("sleep", "wake to first token", "MiB left"), rows[1:])

    def _load(self, server: Server, count: int, length: int, tokens: int) -> int:
        """Send `count` random prompts of `length` tokens. Returns how many tokens came back."""
        return int(self.kind.generate(server, prompts(count, length, self.random), tokens))

    @contextmanager
    def _restored(self) -> Iterator[Server]:
        with self.model.running("sleep-wake", self.model.fast_command("require")) as server:
            server.first_token(*self.kind.first_request)
            yield server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    served_model.add_rank_arguments(parser)
    add_time_limit(parser)
    parser.set_defaults(step_limit=1800)
    add = parser.add_argument
    add("server", choices=KINDS)
    add("--steps", default=",".join(STEPS))
    add("--runs", type=int, default=5)
    add("--fills", type=int, default=5, help="runs that first fill the KV cache, which is slow")
    add("--cycles", type=int, default=200)
    add("--change-every", type=int, default=25, help="cycles between changes of the weights")
    add("--load", type=int, default=4, help="standby: clients that keep sending")
    add("--rest", type=float, default=1, help="standby: seconds between a sleep and its wake")
    add(
        "--no-normal-launch",
        action="store_true",
        help="standby: compare only with the server's own tokens from before its first sleep",
    )
    add(
        "--begin-when",
        type=Path,
        metavar="FILE",
        help="standby: start the server, and then wait until this file exists. That lets several "
        "runs start side by side, and be timed one at a time",
    )
    add("server_words", nargs="*", metavar="FLAG", help="after --, more flags for the server")


def run(args: argparse.Namespace) -> Results:
    if args.steps == "standby":
        report = Report(args)
        args.step_limit = report.seconds_left()
        model = served_model.ServedModel(args.server, args, ranks=args.ranks)
        args.step_limit = report.seconds_left()
        return standby.run(model, args, report)
    if args.ranks > 1 or "standby" in args.steps:
        raise SystemExit(
            "Give --steps standby. It runs by itself, and no other step takes --ranks."
        )
    chosen = served_model.chosen_steps(args.steps, STEPS)
    steps = Steps(args)
    return {step: getattr(steps, step)() for step in chosen}
