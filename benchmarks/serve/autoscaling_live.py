"""Bursts against a @checkpointable deployment under Ray Serve, and the simulator's prediction.

Each burst finds no replica and needs two. The simulator gets the run's arrivals and its mean start
time, and nothing else. Replica-seconds count every replica that is starting, running or stopping.
"""

import argparse
import asyncio
import secrets
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig

from benchmarks.shared import Results, prepare_local_servers, wait_for
from ray_ckpt import CheckpointMixin, checkpointable
from ray_ckpt.serve.autoscaling import restore_aware_config
from ray_ckpt.serve.autoscaling.simulator.deployment import simulate
from ray_ckpt.serve.autoscaling.simulator.model import Replicas, Request

APP = "bursts"
SLOTS = 2
REQUEST_S = 0.5
RATE = 6  # a second: one and a half replicas' worth
CLIENTS = 32  # bounds the backlog on a slow machine
PATIENCE_S = 240


class Model(CheckpointMixin):
    def __init__(self) -> None:
        self.token = secrets.token_hex()  # the same in every replica that was restored

    async def __call__(self) -> tuple[str, str, str]:
        await asyncio.sleep(REQUEST_S)
        return serve.get_replica_context().replica_tag, self.checkpoint_info.origin, self.token


class Burst(NamedTuple):
    arrivals: list[float]
    answers: list[tuple[str, str, str]]  # replica, origin, token


class Census(threading.Thread):
    """Counts the replicas ten times a second."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.counts: list[tuple[float, int, int]] = []  # time, starting, in any state
        self.stopped = threading.Event()

    def run(self) -> None:
        while not self.stopped.wait(0.1):
            states = replica_states()
            self.counts.append((time.monotonic(), states.get("STARTING", 0), sum(states.values())))

    def seconds(self, column: int) -> float:
        pairs = zip(self.counts, self.counts[1:], strict=False)
        return sum((later[0] - earlier[0]) * earlier[column] for earlier, later in pairs)


def replica_states() -> dict[Any, int]:
    return serve.status().applications[APP].deployments["Model"].replica_states


def two_replicas(wait_cost: float) -> AutoscalingConfig:
    return restore_aware_config(
        max_replicas=2, initial_replicas=0, target_ongoing_requests=SLOTS, wait_cost=wait_cost
    )


def deploy(config: AutoscalingConfig, store: str, **options: Any) -> Any:
    model: Any = serve.deployment(
        max_ongoing_requests=SLOTS,
        autoscaling_config=config,
        ray_actor_options={"num_cpus": 0},
        **options,
    )(checkpointable(store=store)(Model))
    return serve.run(model.bind(), name=APP, route_prefix=None)


def burst(handle: Any, seconds: float) -> Burst:
    """Send for `seconds` and until two replicas have answered, then wait until none is left."""
    result = Burst([], [])
    began = time.monotonic()

    def call() -> None:
        result.arrivals.append(time.monotonic())
        result.answers.append(handle.remote().result(timeout_s=PATIENCE_S))

    def send() -> bool:
        if sum(not sent.done() for sent in calls) < CLIENTS:
            calls.append(clients.submit(call))
        replicas = {replica for replica, _, _ in list(result.answers)}
        return time.monotonic() - began >= seconds and len(replicas) >= 2

    calls: list[Future[None]] = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        wait_for(send, "a second replica", every=1 / RATE)
    for sent in calls:
        sent.result()  # raises if the request failed
    wait_for(lambda: not any(replica_states().values()), "the last replica to stop", every=0.1)
    return result


def measure(handle: Any, config: AutoscalingConfig, count: int, seconds: float) -> dict[str, Any]:
    burst(handle, 0)  # makes the snapshot
    census = Census()
    census.start()
    wait_for(lambda: census.counts, "the first count of replicas", every=0.1)
    bursts = [burst(handle, seconds) for _ in range(count)]
    census.stopped.set()
    census.join()

    origins = list({replica: origin for b in bursts for replica, origin, _ in b.answers}.values())
    if set(origins) != {"restored"}:
        raise SystemExit(f"Not every replica was restored: {origins}. Run `ray-ckpt doctor`.")
    began, start_s = census.counts[0][0], census.seconds(1) / len(origins)
    requests = [
        Request(arrival - began, REQUEST_S) for b in bursts for arrival in sorted(b.arrivals)
    ]
    replicas = Replicas(slots=SLOTS, start_s=start_s, ray_start_s=0)
    predicted = simulate(requests, config, replicas, until=census.counts[-1][0] - began)
    return {
        "requests": len(requests),
        "mean_start_s": round(start_s, 2),
        "starts": len(origins),
        "predicted_starts": predicted.starts,
        "replica_seconds": round(census.seconds(2), 1),
        "predicted_replica_seconds": round(predicted.gpu_seconds, 1),
        "error": round(predicted.gpu_seconds / census.seconds(2) - 1, 3),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bursts", type=int, default=3)
    parser.add_argument("--burst-s", type=float, default=15)
    parser.add_argument("--wait-cost", type=float, default=0.1)


def run(args: argparse.Namespace) -> Results:
    prepare_local_servers()
    config = two_replicas(args.wait_cost)
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    serve.start(proxy_location="Disabled")
    with tempfile.TemporaryDirectory() as store:
        try:
            return measure(deploy(config, store), config, args.bursts, args.burst_s)
        finally:
            serve.shutdown()
            ray.shutdown()
