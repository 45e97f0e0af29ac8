"""What @checkpointable adds to a call under Ray Serve, and what a killed engine costs.

Latency: one caller, alternating between an undecorated and a restored replica, so that both see
the same noise. Throughput: a 10 ms handler with every slot busy, in alternating rounds.
Scaling: 1 to 3 to 1 replicas under load, with one engine killed while there are three.
"""

import argparse
import asyncio
import collections
import contextlib
import logging
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy
import psutil
import ray
from ray import serve

from benchmarks.shared import Results, prepare_local_servers
from ray_ckpt import CheckpointMixin, checkpointable
from tests.support.ray_cluster import cluster

SLOTS = 5  # Serve's default max_ongoing_requests
HANDLER_SECONDS = 0.01
SETTINGS: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.2,
    "logging_config": {"enable_access_log": False},
}


class Handler(CheckpointMixin):
    async def small(self, value: Any) -> Any:
        return value

    def small_sync(self, value: Any) -> Any:
        return value

    async def work(self) -> tuple[str, str]:
        await asyncio.sleep(HANDLER_SECONDS)
        return serve.get_replica_context().replica_tag, self.checkpoint_info.origin


def deploy(name: str, cls: type) -> Any:
    application = serve.deployment(cls, **SETTINGS).bind()
    return serve.run(application, name=name, route_prefix=None, external_scaler_enabled=True)


async def latency(handles: dict[str, Any], method: str, value: Any, calls: int) -> dict[str, float]:
    methods = {name: getattr(handle, method) for name, handle in handles.items()}
    times = collections.defaultdict[str, list[float]](list)
    for _ in range(calls + calls // 10):
        for name, bound in methods.items():
            began = time.perf_counter()
            await bound.remote(value)
            times[name].append(1000 * (time.perf_counter() - began))
    medians = {f"{name}_ms": statistics.median(all_[-calls:]) for name, all_ in times.items()}
    return {**medians, "added_ms": medians["restored_ms"] - medians["undecorated_ms"]}


async def throughput(handles: dict[str, Any], seconds: float) -> dict[str, float]:
    async def caller(work: Any, until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            await work.remote()
            count += 1
        return count

    rates = collections.defaultdict[str, list[float]](list)
    for _ in range(5):
        for name, handle in handles.items():
            began = time.perf_counter()
            callers = [caller(handle.work, began + seconds / 5) for _ in range(SLOTS)]
            rates[name].append(sum(await asyncio.gather(*callers)) / (time.perf_counter() - began))
    medians = {f"{name}_per_s": statistics.median(all_) for name, all_ in rates.items()}
    return {**medians, "ratio": medians["restored_per_s"] / medians["undecorated_per_s"]}


def engines() -> list[psutil.Process]:
    """Among the processes that this benchmark started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any("ray_ckpt.workloads.python.inside.main" in word for word in process.cmdline()):
                found.append(process)
    return found


async def scaling(handle: Any, scale: Callable[[int], None]) -> dict[str, Any]:
    origins: dict[str, str] = {}
    answered, lost = 0, []

    async def caller() -> None:
        nonlocal answered
        while True:
            try:
                replica, origin = await handle.work.remote()
                origins[replica] = origin
                answered += 1
            except Exception as error:
                lost.append((phase, type(error).__name__))

    async def until(condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(300):
            while not condition():
                await asyncio.sleep(0.2)

    phase = "up"
    callers = [asyncio.create_task(caller()) for _ in range(2 * SLOTS)]
    await asyncio.to_thread(scale, 3)
    await until(lambda: len(origins) >= 3)
    phase, killed = "kill", time.perf_counter()
    engines()[0].send_signal(signal.SIGKILL)
    await until(lambda: len(origins) >= 4)
    phase, replaced = "down", time.perf_counter() - killed
    await asyncio.to_thread(scale, 1)
    await until(lambda: len(engines()) == 1)
    for task in callers:
        task.cancel()
    return {
        "answered": answered,
        "lost": len(lost),
        "lost_outside_the_kill": sum(when != "kill" for when, _ in lost),
        "in_flight_at_most": SLOTS,
        "errors": sorted({kind for _, kind in lost}),
        "replaced_after_s": replaced,
        "origins": list(origins.values()),
    }


def measure(calls: int, seconds: float) -> dict[str, Any]:
    deploy("first", checkpointable(Handler))._ray_ckpt_published.remote().result()
    serve.delete("first")
    restored = checkpointable(mode="require")(Handler)
    handles = {"undecorated": deploy("plain", Handler), "restored": deploy("copy", restored)}
    results = {
        "async call": asyncio.run(latency(handles, "small", 1, calls)),
        "sync call": asyncio.run(latency(handles, "small_sync", 1, calls)),
        "1 MiB array": asyncio.run(latency(handles, "small", numpy.ones(2**17), calls // 5 + 1)),
        "throughput": asyncio.run(throughput(handles, seconds)),
    }
    serve.delete("plain")

    def scale(replicas: int) -> None:
        # What Serve's REST endpoint for external scalers calls; that needs the dashboard.
        client: Any = serve.context._get_global_client()
        update = client._controller.update_deployment_replicas
        ray.get(update.remote(handles["restored"].deployment_id, replicas))

    return {**results, "scaling": asyncio.run(scaling(handles["restored"], scale))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calls", type=int, default=2000, help="for each latency figure")
    parser.add_argument("--seconds", type=float, default=10, help="for each throughput figure")


def run(args: argparse.Namespace) -> Results:
    prepare_local_servers()
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(folder, http=False, logging_level=logging.ERROR),
    ):
        return measure(args.calls, args.seconds)
