"""The step `standby` of sleep_wake: a server without a snapshot sleeps and wakes under load.

It never captures, and every sleep asks for standby, so the driver never checkpoints the server.
"""

import argparse
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.report import Report
from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU, Server, gpu_mib
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import Results, medians, say, wait_for
from ray_ckpt.gpu.sleep_plan import STANDBY
from ray_ckpt.workloads.server.control import Launcher

_LOAD_TOKENS = 2  # a prefill and a decode step
_DRAIN_SECONDS = 60
_COLUMNS = ("sleep", "wake until the memory is back", "GPU bytes freed")
_WHAT_IS_CHECKED = (
    "Every request of the load must succeed with all of its tokens. Their text depends on the "
    "batches that they happen to form, and is not compared. After each wake the load pauses, and "
    "one client's tokens and log-probabilities are compared."
)


class _Load:
    """Clients that each send one request after another, until `finish`."""

    def __init__(self, model: ServedModel, server: Server, clients: int) -> None:
        self._model = model
        self._server = server
        self._must_finish = threading.Event()
        self._threads = ThreadPoolExecutor(max(clients, 1))
        self._spans: list[tuple[float, float]] = []  # when each request was sent and answered
        self._clients = [self._threads.submit(self._send) for _ in range(clients)]

    def wait_until_running(self) -> None:
        def is_running() -> bool:
            return len(self._spans) >= len(self._clients) or any(map(Future.done, self._clients))

        wait_for(is_running, "the first answers of the load", every=0.005)

    def finish(self) -> list[tuple[float, float]]:
        """Wait for the running requests. Raises if any request has failed."""
        self.close()
        for client in self._clients:
            client.result()
        return self._spans

    def close(self) -> None:
        self._must_finish.set()
        self._threads.shutdown(wait=False)

    def _send(self) -> None:
        draw = random.Random()
        while not self._must_finish.is_set():
            sent = time.perf_counter()
            count = self._model.kind.generate(self._server, prompts(1, 8, draw), _LOAD_TOKENS)
            if count != _LOAD_TOKENS:
                raise RuntimeError(f"WRONG: a request got {count} of {_LOAD_TOKENS} tokens.")
            self._spans.append((sent, time.perf_counter()))


class _Standby:
    def __init__(self, model: ServedModel, args: argparse.Namespace, report: Report) -> None:
        self._model = model
        self._args = args
        self._report = report
        self._rows: list[tuple[float, float, int]] = []
        self._requests = 0
        self._waited = 0
        self._mib_on_standby = 0
        self.sample: Any = None  # from before the first sleep

    def run(self) -> None:
        model = self._model
        with model.running("standby", model.cold_command()) as server:
            server.first_token(*model.kind.first_request)
            launcher = Launcher.find(server.pid)
            if not launcher:
                raise RuntimeError("the launcher has run the plain server, which cannot sleep")
            with closing(launcher):
                self.sample = model.sample(server)
                self._report.add({"started after": server.elapsed(), "sample": self.sample})
                say(f"started after {server.elapsed():.0f} s")
                if path := self._args.begin_when:
                    wait_for(path.exists, str(path), 0.05, self._report.seconds_left())
                for _ in range(self._args.cycles):
                    self._cycle(server, launcher)
        time.sleep(0.5 * ON_GPU)  # the driver takes a moment to free a dead server's memory
        self._report.add({"MiB kept, by nvidia-smi": self._mib_on_standby - gpu_mib()})
        if ON_GPU and not all(freed for _, _, freed in self._rows):
            self._report.fail("A sleep freed no GPU memory.")

    def _cycle(self, server: Server, launcher: Launcher) -> None:
        is_last = len(self._rows) + 1 == self._args.cycles
        mib_awake = gpu_mib() if is_last else 0
        with closing(_Load(self._model, server, self._args.load)) as load:
            load.wait_until_running()
            began = time.perf_counter()
            freed = launcher.sleep(STANDBY, _DRAIN_SECONDS) or 0
            slept = time.perf_counter()
            time.sleep(self._args.rest)
            sizes = launcher.sizes()
            if is_last:
                self._mib_on_standby = gpu_mib()
                self._report.add({"MiB freed, by nvidia-smi": mib_awake - self._mib_on_standby})
            waking = time.perf_counter()
            launcher.wake()
            woke = time.perf_counter()
            spans = load.finish()
        self._requests += len(spans)
        self._waited += sum(sent < waking < answered for sent, answered in spans)
        if self._model.sample(server) != self.sample:
            raise RuntimeError(f"WRONG: the tokens changed in cycle {len(self._rows) + 1}.")
        self._rows.append((slept - began, woke - waking, freed))
        say(
            "  {}: sleep {:.3f} s, wake {:.3f} s, {} bytes".format(len(self._rows), *self._rows[-1])
        )
        self._report.add(
            {
                "cycles with the same tokens": len(self._rows),
                # The first cycle also runs the launcher's canary, before the sleep and after it.
                "medians": medians(_COLUMNS, self._rows[1:] or self._rows),
                "GPU bytes kept on each GPU, or 0 if the driver does not say": sizes.standby,
                "bytes saved in RAM": sizes.saved_in_ram,
                "must keep its contexts": sizes.must_keep_context,
                "requests answered": self._requests,
                "requests that waited for a wake": self._waited,
                "each cycle": [list(row) for row in self._rows],
            }
        )


def run(model: ServedModel, args: argparse.Namespace, report: Report) -> Results:
    report.add({"ranks": args.ranks, "clients": args.load, "checked": _WHAT_IS_CHECKED})
    report.add({"cycles with the same tokens": 0, "equal to a normal launch": "not compared"})
    standby = _Standby(model, args, report)
    with ThreadPoolExecutor(1) as threads:
        normal = None if args.no_normal_launch else threads.submit(model.normal_sample)
        with report.guarded():
            standby.run()
        if normal and standby.sample:
            with report.guarded():
                is_equal = normal.result() == standby.sample
                report.add({"equal to a normal launch": is_equal})
                if not is_equal:
                    report.fail(f"WRONG: a normal launch gives {normal.result()}.")
    return report.results
