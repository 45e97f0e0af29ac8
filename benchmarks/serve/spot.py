"""Drains and kills the nodes of a Ray cluster under steady load.

Three nodes on this machine, each with its own cache, run two replicas of a sentence encoder; the
store is on a local S3 server. A lost node is replaced by one with an empty cache. Before a kill the
spare node's cache is emptied too, so that the replica comes from the store.

It fails if a drain loses a request, an answer is wrong, or a later replica starts cold.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from typing import Any

import httpx

from benchmarks.serve.deployments import Encoder
from benchmarks.shared import Results, prepare_local_servers, say
from tests.support import ray_nodes
from tests.support.hub import cached
from tests.support.ports import free_port
from tests.support.ray_cluster import deploy
from tests.support.s3 import Bucket, S3Server
from tests.support.waiting import eventually

NOTICE_S, CLIENTS, PAUSE_S = 120, 2, 0.2


class Load:
    """Clients that never retry."""

    def __init__(self, url: str) -> None:
        self.sent = self.lost = 0
        self.vectors: set[tuple[float, ...]] = set()
        self.first: dict[str, tuple[float, str]] = {}  # each node's first answer, and its start
        self._url, self._stop = url, threading.Event()
        self._threads = [threading.Thread(target=self._ask) for _ in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _ask(self) -> None:
        with httpx.Client(timeout=NOTICE_S) as client:
            while not self._stop.wait(PAUSE_S):
                self.sent += 1
                try:
                    answer = client.get(self._url).raise_for_status().json()
                except httpx.HTTPError:
                    self.lost += 1
                else:
                    self.vectors.add(tuple(answer["vector"]))
                    self.first.setdefault(answer["node"], (time.monotonic(), answer["start"]))


def measure(decorated: bool, drains: int, kills: int, folder: str) -> dict[str, Any]:
    import ray
    from ray import serve

    from ray_ckpt import CheckpointMixin, checkpointable

    def is_ready(node: str) -> bool:
        cache = nodes.caches[node]
        return not decorated or ((cache / "digests").exists() and ray_nodes.is_cached(cache))

    def is_alive(node: str) -> bool:
        return any(it["Alive"] for it in ray.nodes() if it["NodeID"] == node)

    model = (
        checkpointable(type("Encoder", (Encoder, CheckpointMixin), {})) if decorated else Encoder
    )
    deployment = serve.deployment(
        model, ray_actor_options={"num_cpus": 0, "resources": {"spot": 1}}
    )
    arguments = [str(cached("sentence-transformers/all-MiniLM-L6-v2"))]
    http = {"host": "127.0.0.1", "port": free_port()}
    seconds: dict[str, list[float]] = {"drain": [], "kill": []}
    lost: Counter[str] = Counter()
    with ray_nodes.cluster(folder, proxy_location="HeadOnly", http_options=http) as nodes:
        live = [nodes.add(spot=1) for _ in range(3)]
        for count in (1, 2):
            versioned = deployment.options(num_replicas=count, _internal=True, version="1")
            deploy(serve.RunTarget(versioned.bind(*arguments)))
            eventually(lambda: all(map(is_ready, live)), 600)
        with closing(Load(f"http://127.0.0.1:{http['port']}/")) as load:
            eventually(lambda: len(load.first) == 2)
            for event in ["drain"] * drains + ["kill"] * kills:
                (spare,) = set(live) - set(load.first)
                victim = next(node for node in live if node != spare)
                eventually(lambda node=spare: is_ready(node), 600)
                before, began = load.lost, time.monotonic()
                if event == "drain":
                    nodes.drain(victim, NOTICE_S)
                else:
                    shutil.rmtree(nodes.caches[spare], ignore_errors=True)
                    began = time.monotonic()
                    nodes.kill(victim)
                at, start = eventually(lambda node=spare: load.first.get(node), 600)
                if event == "drain":  # a drained node leaves once it is idle
                    eventually(lambda node=victim: not is_alive(node), NOTICE_S)
                    nodes.kill(victim)
                shutil.rmtree(nodes.caches[victim], ignore_errors=True)
                seconds[event].append(at - began)
                lost[event] += load.lost - before
                say(f"{event}: {start} after {at - began:.1f} s; {load.lost} requests lost so far")
                live = [*(node for node in live if node != victim), nodes.add(spot=1)]
    return {
        "requests": load.sent,
        "lost": {"drain": load.lost - lost["kill"], "kill": lost["kill"]},
        "different_answers": len(load.vectors),
        "starts": Counter(start for _, start in load.first.values()),
        **{f"{event}_to_serving_s": _spread(times) for event, times in seconds.items() if times},
    }


def _spread(times: list[float]) -> dict[str, float]:
    figures = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    return {"count": len(times), **{name: round(value, 1) for name, value in figures.items()}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--drains", type=int, default=20)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--undecorated", action="store_true")


def run(args: argparse.Namespace) -> Results:
    prepare_local_servers()
    with closing(S3Server()) as server, tempfile.TemporaryDirectory(prefix="spot-") as folder:
        os.environ.update(Bucket(server).environment, AWS_ENDPOINT_URL=server.endpoint)
        result = measure(not args.undecorated, args.drains, args.kills, folder)
    cold = sum(n for start, n in result["starts"].items() if start.startswith(("cold", "captured")))
    problems = {
        "a drain lost a request": result["lost"]["drain"],
        "the replicas gave different answers": result["different_answers"] != 1,
        "a replica after the first was not restored": cold > 1,
    }
    return result | {"failures": [problem for problem, found in problems.items() if found]}
