"""Several models take turns on one GPU: through the gateway, and by restarting their servers.

The first runs on vLLM and the others on SGLang. They have different weights and the default share
of GPU memory, so only one fits at a time. A swap is timed from the request to its first token, and
includes putting an idle model to sleep. Without a GPU, give --shape tiny: the gateway then restores
snapshots instead of waking them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from benchmarks.servers import served_model
from benchmarks.servers.kinds import KINDS
from benchmarks.servers.process import ON_GPU, Server, wait_for_an_empty_gpu
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import PROJECT, Results, say

FIRST_PATH, FIRST_BODY = KINDS["vllm"].first_request


class ServerBehindGateway:
    """Reaches a server's own routes through the gateway."""

    def __init__(self, gateway: Server, name: str) -> None:
        self._gateway = gateway
        self._name = name

    def call(self, path: str, body: Any = None) -> Any:
        return self._gateway.call(f"/models/{self._name}{path}", body)


def models_file_entry(model: ServedModel) -> Results:
    env = {name: value for name, value in model.env.items() if os.environ.get(name) != value}
    return {model.kind.package: model.flags, "python": model.python, "env": env}


def time_swaps(gateway: Server, models: dict[str, ServedModel], args: Any) -> Results:
    expected = {name: model.reference()["sample"] for name, model in models.items()}

    def check(name: str) -> None:
        if models[name].sample(ServerBehindGateway(gateway, name)) != expected[name]:
            raise SystemExit(f"WRONG: the tokens of {name} are not a normal launch's.")

    def keep_busy(name: str) -> int:
        end = time.monotonic() + args.seconds
        rounds = 0
        while time.monotonic() < end:
            check(name)
            rounds += 1
        return rounds

    gateway.first_token("/health", None)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # Two rounds are not counted: the first restores each model, and the second is its first wake.
    for name in list(models) * (2 + args.runs):
        time.sleep(1)
        began = time.perf_counter()
        gateway.call(FIRST_PATH, {**FIRST_BODY, "model": name})
        seconds[name].append(time.perf_counter() - began)
        states = [it["state"] for it in gateway.call("/status")["models"]]
        say(f"{name}: {seconds[name][-1]:.3f} s {states}")
        if states.count("awake") != 1:
            raise SystemExit("More than one model fits on the GPU, so no swap took place.")
        check(name)
    with ThreadPoolExecutor() as threads:
        rounds = list(threads.map(keep_busy, models))
    return {
        "swap": statistics.median(it for each in seconds.values() for it in each[2:]),
        "each swap": {name: each[2:] for name, each in seconds.items()},
        "right answers under load": rounds,
        "wakes": [it["wakes"] for it in gateway.call("/status")["models"]],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    for package in KINDS:
        parser.add_argument(f"--{package}-python", default=f"{PROJECT}/.tools/{package}/bin/python")
        parser.add_argument(f"--{package}-pythonpath", help="PYTHONPATH for that server")
    parser.add_argument("--models", type=int, default=3, choices=range(2, 9), metavar="COUNT")
    parser.add_argument("--runs", type=int, default=5, help="swaps to each model")
    parser.add_argument("--seconds", type=float, default=60, help="of load on all models at once")


def run(args: argparse.Namespace) -> Results:
    options = vars(args)
    models = {}
    for seed in range(args.models):
        package = "sglang" if seed else "vllm"
        python = options[f"{package}_python"]
        pythonpath = options[f"{package}_pythonpath"]
        models[f"{package}-{seed}"] = ServedModel(package, args, seed, python, pythonpath)
    config = {
        "store": served_model.store(args),
        "max_awake": None if ON_GPU else 1,
        "models": {name: models_file_entry(model) for name, model in models.items()},
    }
    file = args.work.resolve() / "models.yaml"
    file.write_text(json.dumps(config))

    cli = [sys.executable, "-m", "ray_ckpt.cli"]
    subprocess.run([*cli, "build", file], cwd="/", stdout=sys.stderr, check=True)
    normal = [model.reference() for model in models.values()]
    if len({str(launch["sample"]) for launch in normal}) < len(models):
        raise SystemExit("WRONG: two models give the same tokens, so a misroute would not show.")
    # A restart ends the previous model's server, and launches the next.
    restarts = [normal[at - 1]["exit"] + launch["first_token"] for at, launch in enumerate(normal)]

    wait_for_an_empty_gpu()
    env = {**os.environ, "RAY_CKPT_MODE": "require"}
    log = args.work / f"gateway-{args.label}.log"
    with closing(Server([*cli, "serve", str(file)], env, log, args.step_limit)) as gateway:
        return {**time_swaps(gateway, models, args), "restart with warm compile caches": restarts}
