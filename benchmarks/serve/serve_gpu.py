"""A 16 GB transformers model with a CUDA graph under Ray Serve.

  scale  one replica captures; then one more is restored, then two at once. All must give the
         same logits. The four share the GPU.
  zero   from no replica, request to response: an empty deployment, the model with
         @checkpointable, and the same class undecorated.

Without a GPU, pass --shape tiny.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve

from benchmarks.serve.deployments import SHAPES, Empty, Llama, write_weights
from benchmarks.shared import Results, in_new_process, prepare_local_servers, wait_for
from ray_ckpt import checkpointable
from ray_ckpt.bench.measure import Gpu
from ray_ckpt.gpu import devices

IDLE_SECONDS = 5  # at zero replicas; a spare worker is ready by then
Answer = dict[str, Any]


def replicas(name: str) -> dict[str, int]:
    (deployment,) = serve.status().applications[name].deployments.values()
    return {str(getattr(k, "value", k)): n for k, n in deployment.replica_states.items() if n}


class Benchmark:
    def __init__(self, weights: str, runs: int) -> None:
        self.weights = weights
        self.runs = runs
        self.gpu = Gpu() if devices.facts(os.environ) else None
        self.actor = {"num_gpus": 0.25 if self.gpu else 0}
        self.first: Answer | None = None

    def deploy(self, name: str, target: type, **options: Any) -> Any:
        deployment: Any = serve.deployment(ray_actor_options=self.actor, **options)(target)
        application = deployment.bind(*([] if target is Empty else [self.weights]))
        by_hand = "num_replicas" in options
        return serve.run(application, name=name, route_prefix=None, external_scaler_enabled=by_hand)

    def check(self, answer: Answer) -> None:
        if self.first is None:
            self.first = answer
            print(f"first replica: {answer}", flush=True)
        origin = "captured" if answer["replica"] == self.first["replica"] else "restored"
        same = all(answer[part] == self.first[part] for part in ("logits", "drawn"))
        if answer["origin"] != origin or not same or not answer["spread"] > 0.01:
            raise SystemExit(f"WRONG: expected a {origin} copy of {self.first}, and got {answer}")

    def scale(self) -> dict[str, Any]:
        from ray.serve.context import _get_global_client

        # serve.run with another count would replace the replicas that are running.
        handle = self.deploy("scale", checkpointable(Llama), num_replicas=1)
        answers, results = dict[str, Answer](), {}

        def heard_from(count: int) -> bool:
            answer = handle.remote().result()
            self.check(answer)
            answers[answer["replica"]] = answer
            return len(answers) == count

        heard_from(1)
        client: Any = _get_global_client()
        for before, count in ((1, 2), (2, 4)):
            began = time.perf_counter()
            ray.get(
                client._controller.update_deployment_replicas.remote(handle.deployment_id, count)
            )
            wait_for(partial(heard_from, count), "the new replicas", every=0.02)
            new = [answer["timings"] for answer in list(answers.values())[before:]]
            results[f"{before} to {count}"] = {"seconds": time.perf_counter() - began, "new": new}
            print(
                f"{before} to {count}, identical logits:",
                results[f"{before} to {count}"],
                flush=True,
            )
        serve.delete("scale")
        return results

    def zero(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, target, runs in (
            ("empty", Empty, min(self.runs, 3)),
            ("checkpointable", checkpointable(Llama), self.runs),
            ("undecorated", Llama, 1),
        ):
            results[name] = self.from_zero(name, target, runs)
        return results

    def from_zero(self, name: str, target: type, runs: int) -> dict[str, Any]:
        scaling = {
            "min_replicas": 0,
            "initial_replicas": 0,
            "max_replicas": 1,
            "upscale_delay_s": 0,
            "downscale_delay_s": 1,
            "metrics_interval_s": 0.1,
            "look_back_period_s": 0.5,
        }
        handle = self.deploy(
            name, target, autoscaling_config=scaling, graceful_shutdown_wait_loop_s=0.1
        )
        each: list[float] = []
        while len(each) < runs:
            wait_for(lambda: not replicas(name), "the last replica to stop", every=0.02)
            time.sleep(IDLE_SECONDS)
            if self.gpu:
                self.gpu.used()
            began = time.perf_counter()
            answer = handle.remote().result(timeout_s=300)
            seconds = time.perf_counter() - began
            print(f"{name}: {seconds:.2f} s {answer.get('timings') or ''}", flush=True)
            if name == "checkpointable":
                self.check(answer)
            elif answer and self.first and answer["logits"] != self.first["logits"]:
                raise SystemExit("WRONG: a restored replica's logits are not a normal start's.")
            if answer.get("origin") != "captured":
                each.append(seconds)
        serve.delete(name)
        return {"seconds": statistics.median(each), "each": each, "timings": answer.get("timings")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("steps", nargs="*", default=["scale", "zero"])
    parser.add_argument("--folder", help="for the weights and the snapshot; in RAM, 35 GB")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--spare", action="store_true", help="have Ray keep a worker ready")
    parser.add_argument("--runs", type=int, default=5)


def run(args: argparse.Namespace) -> Results:
    if not set(args.steps) <= {"scale", "zero"}:
        raise SystemExit("The steps are scale and zero.")
    prepare_local_servers()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        weights = os.path.join(folder, "weights")
        in_new_process(write_weights, args.shape, Path(weights))
        size = sum(path.stat().st_size for path in Path(weights).iterdir())
        results: Results = {"weights": size}
        os.environ |= {
            "RAY_CKPT_STORE": os.path.join(folder, "store"),
            "RAY_CKPT_CACHE_DIR": os.path.join(folder, "cache"),
        }
        if args.spare:
            os.environ["RAY_preload_python_modules"] = "ray_ckpt.serve.spare_worker"  # noqa: SIM112
        benchmark = Benchmark(weights, args.runs)
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=8,
            object_store_memory=1 << 28,
            # Ray does not refill its idle workers, so they would favour whatever is timed first.
            _system_config={"prestart_worker_first_driver": False, "enable_worker_prestart": False},
        )
        try:
            serve.start(proxy_location="Disabled")
            for step in args.steps:
                results[step] = getattr(benchmark, step)()
        finally:
            serve.shutdown()
            ray.shutdown()
    if benchmark.gpu:
        results["gpu_memory_after_shutdown"] = benchmark.gpu.used()
    return results
