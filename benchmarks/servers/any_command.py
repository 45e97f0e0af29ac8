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
    ) -> None:
        self.name = name
        self.words = words
        self.port = port
        self.store = str(Path(args.store or args.work).resolve() / f"snapshots-{name}")
        self.env = {**os.environ, **env, "RAY_CKPT_STORE": self.store}
        self.sample = sample
        self._args = args
        self._first_request = first_request
        self._rate = rate

    def capture(self) -> None:
        with self._running("capture", self._launch("create")) as server:
            if status := server.wait_for_exit():
                raise RuntimeError(f"the capture exited with status {status}")

    def measure(self) -> Results:
        """Compare a normal start with restores from the capture's snapshot."""
        with self._running("normal", self.words) as server:
            server.wait_until_listening()
            server.wait_until_healthy()
            normal = server.first_token(*self._first_request)
            expected = self.sample(server)
            normal_rates = self._rates(server)
        restores = []
        for number in range(self._args.runs):
            with self._running("restore", self._launch("require")) as server:
                restores.append(server.first_token(*self._first_request))
                self._check(server, expected)
                if number == self._args.runs - 1:
                    restored_rates = self._rates(server)
                    wakes = self._wakes(server, expected)
            time.sleep(0.5)  # the driver takes a moment to free its memory
        (manifest,) = Repository(self.store, {}).manifests()
        facts: dict[str, Any] = manifest.facts
        ours = facts.get("gpu_bytes", 0) - facts.get("gpu_zero_bytes", 0)
        results = {
            "normal start": normal,
            "restore": statistics.median(restores),
            **wakes,
            "throughput": statistics.median(restored_rates) / statistics.median(normal_rates),
            "share through the transfer engine": ours and ours / (ours + facts["gpu_driver_bytes"]),
        }
        say(f"{self.name}: " + ", ".join(f"{key} {value:.3f}" for key, value in results.items()))
        each = {"restore": restores, "normal rate": normal_rates, "restored rate": restored_rates}
        return results | {"each": each, "facts": facts, "sample": expected}

    def _launch(self, mode: str) -> list[str]:
        options = [f"--port={self.port}", "--ready=/health", f"--mode={mode}"]
        return [*CLI, "launch", *options, f"--listen=127.0.0.1:{self.port}", "--", *self.words]

    def _check(self, server: Server, expected: Any) -> None:
        if (sample := self.sample(server)) != expected:
            raise SystemExit(f"WRONG: {self.name} gave {sample}, and not {expected}.")

    def _rates(self, server: Server) -> list[float]:
        return [self._rate(server) for _ in range(1 + self._args.runs)][1:]

    def _wakes(self, server: Server, expected: Any) -> dict[str, float]:
        """The median seconds from a wake to the answer to the first request, at each depth."""
        launcher = Launcher.find(server.pid)
        assert launcher
        found = {}
        with closing(launcher):
            for name, plan in (("wake", ASLEEP), ("wake from standby", STANDBY)):
                seconds = []
                for _ in range(self._args.runs):
                    launcher.sleep(plan, 30)
                    time.sleep(1)  # let its loader get ready, as during a real sleep
                    began = time.perf_counter()
                    launcher.wake()
                    server.call(*self._first_request)
                    seconds.append(time.perf_counter() - began)
                    self._check(server, expected)
                found[name] = statistics.median(seconds)
        return found

    @contextmanager
    def _running(self, step: str, command: list[str]) -> Iterator[Server]:
        log = self._args.work / f"{self.name}-{step}.log"
        try:
            with closing(
                Server(command, self.env, log, self._args.step_limit, self.port)
            ) as server:
                yield server
        except Exception:
            say(log.read_text(errors="replace")[-4000:])
            raise
