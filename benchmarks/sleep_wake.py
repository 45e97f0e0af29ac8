"""SGLang or vLLM asleep in place, and back to its first token.

    scripts/loopback.py .tools/vllm/bin/python benchmarks/sleep_wake.py vllm --work DIR \\
        --store RAM --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Steps. Without a GPU pass --shape tiny, which only shows that they run.
  build   capture a snapshot, unless the store has one
  times   both depths, with the tokens of a normal launch. With the context kept, each sleep
          follows a load that fills the KV cache
  cycles  sleep and wake under load, with the weights replaced in place now and then
Each time is that of the call to the launcher, and the median after a first cycle.
"""

import json
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import server_setup
from measured_server import Server, gpu_mib, wait_for_an_empty_gpu
from served_model import Model
from server_kinds import KINDS
from server_setup import ON_GPU, TOKENS, say

from ray_ckpt.workloads.server.control import Launcher
from ray_ckpt.workloads.server.sleep import Sleep

_PROMPT = 2048 if ON_GPU else 256  # tokens


class Benchmark:
    def __init__(self, args: Any) -> None:
        self.args, self.kind, self.draw = args, KINDS[args.server], random.Random(0)
        self.model = Model(args.server, self.kind.seed, args)

    def build(self) -> None:
        with closing(self.model.fast_launch("create")) as server:
            if server.wait_for_exit():
                raise SystemExit(f"No snapshot was made. See {self.model.folder}/create.log")

    def times(self) -> Any:
        expected = self.model.normal()["sample"]
        with self._restored() as (server, launcher):
            return {
                name: self._time(server, launcher, keep_context, expected)
                for name, keep_context in (("context kept", True), ("nothing left", False))
            }

    def cycles(self) -> Any:
        models = [self.model.weights, server_setup.generated_model(self.args, 2)]
        usage, expected = [], {}
        with self._restored() as (server, launcher), ThreadPoolExecutor() as threads:
            for cycle in range(self.args.cycles):
                model = models[cycle // self.args.change_every % 2]
                if cycle % self.args.change_every == 0:
                    if cycle:
                        self.kind.replace_weights(server, model)
                    expected.setdefault(model, self.model.sample(server))
                running = threads.submit(self._load, server, 16, 64, TOKENS)
                time.sleep(self.draw.uniform(0, 0.05))
                launcher.call(Sleep.suspend, cycle % 5 > 0, 60)
                waiting = threads.submit(self._load, server, 4, 64, TOKENS)
                launcher.call(Sleep.resume)
                if running.result() + waiting.result() != 20 * TOKENS:
                    raise SystemExit(f"WRONG: a request was cut in cycle {cycle}.")
                if self.model.sample(server) != expected[model]:
                    raise SystemExit(f"WRONG: other tokens after cycle {cycle}.")
                usage.append((gpu_mib(), *server.usage()))
        if len(expected) == 2 and expected[models[0]] == expected[models[1]]:
            raise SystemExit("WRONG: the new weights gave the old tokens.")
        fifth = max(len(usage) // 5, 1)
        return {
            f"{what}, in the second fifth and the last": [
                statistics.median(it[at] for it in part)
                for part in (usage[fifth : 2 * fifth] or usage, usage[-fifth:])
            ]
            for at, what in enumerate(("GPU MiB", "host MiB", "descriptors"))
        }

    def _time(self, server: Server, launcher: Launcher, keep_context: bool, expected: Any) -> Any:
        rows = []
        for run in range(1 + self.args.runs):
            fills = keep_context and 0 < run <= self.args.fills
            count = -(-self.kind.cache_tokens(server) // _PROMPT) if fills else 8
            self._load(server, count, _PROMPT, 2)
            began = time.perf_counter()
            launcher.call(Sleep.suspend, keep_context, 60)
            asleep = time.perf_counter() - began
            time.sleep(1)
            left, began = gpu_mib(), time.perf_counter()
            launcher.call(Sleep.resume)
            server.call(*self.kind.first_request)
            rows.append((asleep, time.perf_counter() - began, left))
            line = "  sleep {:.3f} s, to the first token {:.3f} s, {} MiB left".format(*rows[-1])
            say(line + ", after a full KV cache" * fills)
            if self.model.sample(server) != expected:
                raise SystemExit("WRONG: the tokens after a wake are not a normal launch's.")
        medians = map(statistics.median, zip(*rows[1:], strict=True))
        return dict(zip(("sleep", "wake to first token", "MiB left"), medians, strict=True))

    def _load(self, server: Server, count: int, length: int, tokens: int) -> int:
        rows = [[self.draw.randrange(200, 20000) for _ in range(length)] for _ in range(count)]
        return int(self.kind.generate(server, rows, tokens))

    @contextmanager
    def _restored(self) -> Iterator[tuple[Server, Launcher]]:
        wait_for_an_empty_gpu()
        with closing(self.model.fast_launch("require")) as server:
            server.first_token(*self.kind.first_request)
            launcher = Launcher.find(server.pid)
            assert launcher is not None
            with closing(launcher):
                yield server, launcher


def main() -> None:
    parser = server_setup.parser(__doc__, needs_shape=True)
    add = parser.add_argument
    add("server", choices=KINDS)
    add("--steps", default="build,times,cycles")
    add("--runs", type=int, default=5)
    add("--fills", type=int, default=5, help="runs that fill the KV cache, which takes a while")
    add("--cycles", type=int, default=200)
    add("--change-every", type=int, default=25, help="cycles between changes of the weights")
    add("--step-limit", type=float, default=1800, help="seconds for one server")
    add("flags", nargs="*", help="after --, more flags for the server")
    args = parser.parse_intermixed_args()
    if set(steps := args.steps.split(",")) - {"build", "times", "cycles"}:
        parser.error("--steps are among build,times,cycles")
    benchmark = Benchmark(args)
    for step in steps:
        print(json.dumps({step: getattr(benchmark, step)()}), flush=True)


if __name__ == "__main__":
    main()
