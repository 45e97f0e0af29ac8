"""SGLang or vLLM asleep in place and back to its first token, beside vLLM's own sleep mode.

    scripts/loopback.py .tools/vllm/bin/python benchmarks/sleep_wake.py vllm --work DIR \\
        --store RAM --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Steps. Without a GPU pass --shape tiny, which only shows that they run.
  normal  a normal launch: the reference tokens. For vLLM on a GPU, its sleep mode at level 1 too
  times   both depths, each time after a load that fills the KV cache
  cycles  sleep and wake under load, with the weights replaced in place now and then
Each time is that of the call to the launcher or the server, and the median after a first cycle.
"""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import server_setup
from measured_server import ADMIN_KEY, Server, gpu_mib, wait_for_an_empty_gpu
from server_kinds import KINDS
from server_setup import ON_GPU, say

from ray_ckpt.workloads.server.control import Launcher
from ray_ckpt.workloads.server.sleep import Sleep

TOKENS = 32 if ON_GPU else 4


class Benchmark:
    def __init__(self, args: Any) -> None:
        self.args, self.kind, self.work = args, KINDS[args.server], args.work.resolve()
        self.models = [server_setup.generated_model(args, seed) for seed in (0, 1)]
        self.flags = server_setup.flags(self.kind, self.models[0]) + args.flags
        # Only so does SGLang open its route for new weights.
        self.flags += [f"--admin-api-key={ADMIN_KEY}"] * (args.server == "sglang")
        self.env = server_setup.environment(self.kind, self.work)
        os.makedirs(self.env["HOME"], exist_ok=True)
        self.fast = [sys.executable, "-P", "-m", f"{args.server}_ext.launcher"]
        self.fast += ["--snapshot-store", server_setup.store(args)]
        self.draw, self.reference = random.Random(0), None

    def build(self) -> None:
        """First, so that all launches have the same compile caches, and so the same results."""
        with closing(self._start("create", [*self.fast, "--snapshot-mode=create"])) as server:
            if server.wait_for_exit():
                raise SystemExit(f"No snapshot was made. See {self.work}/create.log")

    def normal(self) -> Any:
        sleeps = ON_GPU and self.args.server == "vllm"
        command = [*self.kind.normal, *["--enable-sleep-mode"] * sleeps]
        with closing(self._start("normal", command)) as server:
            seconds = server.first_token(*self.kind.first_request)
            server.wait_until_healthy()
            self.reference = self._sample(server)
            own = sleeps and self._time(
                server,
                lambda: server.call("/sleep?level=1", {}),
                lambda: server.call("/wake_up", {}),
            )
        return {"first token": seconds, "its own sleep mode": own or None}

    def times(self) -> Any:
        server, launcher = self._restore("times")
        with closing(server), closing(launcher):
            return {
                name: self._time(
                    server,
                    lambda keep=keep: launcher.call(Sleep.suspend, keep, 60),
                    lambda: launcher.call(Sleep.resume),
                )
                for name, keep in (("context kept", True), ("nothing left", False))
            }

    def cycles(self) -> Any:
        server, launcher = self._restore("cycles")
        usage, expected = [], {}
        with closing(server), closing(launcher), ThreadPoolExecutor() as threads:
            for cycle in range(self.args.cycles):
                model = self.models[cycle // self.args.change_every % 2]
                if cycle % self.args.change_every == 0:
                    if cycle:
                        self.kind.replace_weights(server, model)
                    expected.setdefault(model, self._sample(server))
                running = threads.submit(self._load, server, 16, 64, TOKENS)
                time.sleep(self.draw.uniform(0, 0.05))
                launcher.call(Sleep.suspend, cycle % 3 > 0, 60)
                waiting = threads.submit(self._load, server, 4, 64, TOKENS)
                launcher.call(Sleep.resume)
                if running.result() + waiting.result() != 20 * TOKENS:
                    raise SystemExit(f"WRONG: a request was cut in cycle {cycle}.")
                if self._sample(server) != expected[model]:
                    raise SystemExit(f"WRONG: other tokens after cycle {cycle}.")
                usage.append((gpu_mib(), *server.usage()))
        if len(expected) == 2 and expected[self.models[0]] == expected[self.models[1]]:
            raise SystemExit("WRONG: the new weights gave the old tokens.")
        fifth = max(len(usage) // 5, 1)
        return {
            f"{what}, in the second fifth and the last": [
                statistics.median(it[at] for it in part)
                for part in (usage[fifth : 2 * fifth] or usage, usage[-fifth:])
            ]
            for at, what in enumerate(("GPU MiB", "host MiB", "descriptors"))
        }

    def _time(self, server: Server, sleep: Callable[[], Any], wake: Callable[[], Any]) -> Any:
        rows = []
        for _ in range(1 + self.args.runs):
            self._load(server, *((self.args.fill // 2048, 2048, 2) if ON_GPU else (2, 64, 2)))
            began = time.perf_counter()
            sleep()
            asleep = time.perf_counter() - began
            time.sleep(1)
            left, began = gpu_mib(), time.perf_counter()
            wake()
            server.call(*self.kind.first_request)
            rows.append((asleep, time.perf_counter() - began, left))
            say("  sleep {:.3f} s, to the first token {:.3f} s, {} MiB left".format(*rows[-1]))
            if self._sample(server) != self.reference:
                raise SystemExit("WRONG: the tokens after a wake are not a normal launch's.")
        medians = map(statistics.median, zip(*rows[1:], strict=True))
        return dict(zip(("sleep", "wake to first token", "MiB left"), medians, strict=True))

    def _load(self, server: Server, count: int, length: int, tokens: int) -> int:
        rows = [[self.draw.randrange(200, 20000) for _ in range(length)] for _ in range(count)]
        return int(self.kind.generate(server, rows, tokens))

    def _sample(self, server: Server) -> Any:
        self.kind.flush(server)
        return self.kind.sample(server, TOKENS)

    def _restore(self, name: str) -> tuple[Server, Launcher]:
        server = self._start(name, [*self.fast, "--snapshot-mode=require"])
        try:
            server.first_token(*self.kind.first_request)
            self.reference = self.reference or self._sample(server)
            launcher = Launcher.find(server.pid)
            assert launcher is not None
        except BaseException:
            server.close()
            raise
        return server, launcher

    def _start(self, name: str, command: list[str]) -> Server:
        wait_for_an_empty_gpu()
        log = self.work / f"{name}.log"
        return Server([*command, *self.flags], self.env, log, self.args.step_limit)


def main() -> None:
    parser = server_setup.parser(__doc__, needs_shape=True)
    add = parser.add_argument
    add("server", choices=KINDS)
    add("--steps", default="normal,times,cycles")
    add("--runs", type=int, default=5)
    add("--fill", type=int, default=1 << 20, help="tokens of load: more than the KV cache holds")
    add("--cycles", type=int, default=200)
    add("--change-every", type=int, default=25, help="cycles between changes of the weights")
    add("--step-limit", type=float, default=1800, help="seconds for one server")
    add("flags", nargs="*", help="after --, more flags for the server")
    args = parser.parse_intermixed_args()
    if set(steps := args.steps.split(",")) - {"normal", "times", "cycles"}:
        parser.error("--steps are among normal,times,cycles")
    benchmark = Benchmark(args)
    benchmark.build()
    for step in steps:
        print(json.dumps({step: getattr(benchmark, step)()}), flush=True)


if __name__ == "__main__":
    main()
