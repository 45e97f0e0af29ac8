"""Any server command under measurement: started normally, and through `ray-ckpt launch`."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.servers.process import Server
from benchmarks.shared import Results, say
from ray_ckpt.gpu.sleep_plan import ASLEEP, STANDBY
from ray_ckpt.store.repository import Repository
from ray_ckpt.workloads.server.control import Launcher

CLI = [sys.executable, "-m", "ray_ckpt.cli"]


class Command:
    """`words` run a server on `port`. `first_request` is the path and the body of a short request.

    `sample` gives the results that must not change, and `rate` the work that it does in a second.
    """

    def __init__(
        self,
        name: str,
        words: list[str],
        port: int,
        env: dict[str, str],
        args: argparse.Namespace,
        first_request: tuple[str, Any],
        sample: Callable[[Server], Any],
        rate: Callable[[Server], float],
        warmup: Path | None = None,
    ) -> None:
        self.name = name
        self.words = words
        self.port = port
        self.store = str(Path(args.store or args.work).resolve() / f"snapshots-{name}")
        # A snapshot depends on the home folder, which scripts/loopback.py makes anew for each run.
        (home := args.work.resolve() / f"home-{name}").mkdir(parents=True, exist_ok=True)
        self.own_env = {**env, "HOME": str(home)}
        self.env = {**os.environ, **self.own_env, "RAY_CKPT_STORE": self.store}
        self.sample = sample
        self._args = args
        self._public_port = port + 100
        self._first_request = first_request
        self._rate = rate
        self.warmup = warmup

    def capture(self) -> None:
        with self._running("capture", self._launch("create"), self._public_port) as server:
            if status := server.wait_for_exit():
                raise RuntimeError(f"the capture exited with status {status}")

    def measure(self) -> Results:
        """Time restores from the capture's snapshot, and compare them with a normal start."""
        restores = []
        samples = []
        for number in range(1, 1 + self._args.runs):
            with self._running("restore", self._launch("require"), self._public_port) as server:
                restores.append(server.first_token(*self._first_request))
                samples.append(self.sample(server))
                if number == self._args.runs:
                    normal, expected, rates = self._beside_normal_start(server)
                    wakes = self._wakes(server, samples)
            time.sleep(0.5)  # the driver takes a moment to free its memory
        if wrong := [sample for sample in samples if sample != expected]:
            raise SystemExit(f"WRONG: {self.name} gave {wrong[0]}, and not {expected}.")
        (manifest,) = Repository(self.store, {}).manifests()
        facts: dict[str, Any] = manifest.facts
        # The bytes that the transfer engine has moved, and those that the program has besides.
        ours = facts.get("gpu_bytes", 0) - facts.get("gpu_zero_bytes", 0)
        left = sum(size for name, size in facts.items() if name.startswith("gpu_driver_bytes_"))
        results = {
            "normal start": normal,
            "restore": statistics.median(restores),
            **wakes,
            "throughput": statistics.median(after / before for before, after in rates),
            "share of the allocated bytes": ours and ours / (ours + left),
            "share with the CUDA context": ours and ours / (ours + facts["gpu_driver_bytes"]),
        }
        say(f"{self.name}: " + ", ".join(f"{key} {value:.3f}" for key, value in results.items()))
        each = {"restore": restores, "normal and restored rate": rates}
        return results | {"each": each, "facts": facts, "sample": expected}

    def _launch(self, mode: str) -> list[str]:
        options = [f"--port={self.port}", "--ready=/health", f"--mode={mode}"]
        options += [f"--warmup={self.warmup}"] if self.warmup else []
        return [
            *CLI,
            "launch",
            *options,
            f"--listen=127.0.0.1:{self._public_port}",
            "--",
            *self.words,
        ]

    def _beside_normal_start(
        self, restored: Server
    ) -> tuple[float, Any, list[tuple[float, float]]]:
        """Returns the seconds and the sample of a normal start, and pairs of the two rates.

        The servers take turns, so that they meet the same noise.
        """
        with self._running("normal", self.words, self.port) as normal:
            normal.wait_until_listening()
            normal.wait_until_healthy()
            seconds = normal.first_token(*self._first_request)
            sample = self.sample(normal)
            rates = [
                (self._rate(normal), self._rate(restored)) for _ in range(self._args.rounds + 1)
            ]
        return seconds, sample, rates[1:]

    def _wakes(self, server: Server, samples: list[Any]) -> dict[str, float]:
        """The median seconds from a wake to the answer to the first request, at each depth."""
        launcher = Launcher.find(server.pid)
        assert launcher
        found = {}
        with closing(launcher):
            for name, plan in (("wake", ASLEEP), ("wake from standby", STANDBY)):
                seconds = []
                for _ in range(self._args.runs):
                    launcher.sleep(plan, 30)
                    time.sleep(0.6)  # let its loader get ready, as during a real sleep
                    began = time.perf_counter()
                    launcher.wake()
                    server.call(*self._first_request)
                    seconds.append(time.perf_counter() - began)
                    samples.append(self.sample(server))
                found[name] = statistics.median(seconds)
        return found

    @contextmanager
    def _running(self, step: str, command: list[str], port: int) -> Iterator[Server]:
        log = self._args.work / f"{self.name}-{step}.log"
        try:
            with closing(Server(command, self.env, log, self._args.step_limit, port)) as server:
                yield server
        except Exception:
            say(log.read_text(errors="replace")[-4000:])
            raise
