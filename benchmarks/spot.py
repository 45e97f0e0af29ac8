"""Drains and kills the nodes of a Ray cluster under steady load.

    scripts/loopback.py .venv/bin/python benchmarks/spot.py

Three nodes on this machine, each with its own cache, run two replicas of a sentence encoder; the
store is on a local S3 server. A lost node is replaced by one with an empty cache. Before a kill the
spare node's cache is emptied too, so that the replica comes from the store.

Exits 1 if a drain loses a request, an answer is wrong, or a later replica starts cold.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.support import ray_nodes  # noqa: E402
from tests.support.hub import cached  # noqa: E402
from tests.support.ports import free_port  # noqa: E402
from tests.support.ray_cluster import deploy  # noqa: E402
from tests.support.s3 import Bucket, S3Server  # noqa: E402
from tests.support.waiting import eventually  # noqa: E402

NOTICE_S, CLIENTS, PAUSE_S = 120, 2, 0.2


class Encoder:
    def __init__(self, folder: str) -> None:
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
        self.canary()

    def canary(self) -> list[float]:
        states = self.model(**self.tokenizer("A spot node", return_tensors="pt")).last_hidden_state
        return [round(value, 4) for value in states[0, 0, :4].tolist()]

    def __call__(self) -> dict[str, Any]:
        import ray

        info = getattr(self, "checkpoint_info", None)
        return {
            "vector": self.canary(),
            "node": ray.get_runtime_context().get_node_id(),
            "start": f"{info.origin} ({info.tier})" if info else "undecorated",
        }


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
        return not decorated or ((cache / "verdicts").exists() and ray_nodes.is_cached(cache))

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
                said = (
                    f"{event}: {start} after {at - began:.1f} s; {load.lost} requests lost so far"
                )
                print(said, file=sys.stderr, flush=True)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drains", type=int, default=20)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--undecorated", action="store_true")
    options = parser.parse_args()
    if not os.environ.get("LOOPBACK_ONLY"):
        parser.error("run this through scripts/loopback.py")
    os.environ.setdefault("RAY_CKPT_CRIU", str(ROOT / ".tools/criu/bin/criu"))
    with closing(S3Server()) as server, tempfile.TemporaryDirectory(prefix="spot-") as folder:
        os.environ.update(Bucket(server).environment, AWS_ENDPOINT_URL=server.endpoint)
        result = measure(not options.undecorated, options.drains, options.kills, folder)
    print(json.dumps(result, indent=2))
    cold = sum(n for start, n in result["starts"].items() if start.startswith(("cold", "captured")))
    return int(bool(result["lost"]["drain"]) or result["different_answers"] != 1 or cold > 1)


if __name__ == "__main__":
    sys.exit(main())
