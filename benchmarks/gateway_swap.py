"""Three models take turns on one GPU: through the gateway, by vLLM's sleep mode, and by restarts.

    scripts/loopback.py .venv/bin/python benchmarks/gateway_swap.py --work DIR --store RAM \\
        --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Two are SGLang and one is vLLM, with different weights and the default memory share, so that one
fits at a time. A swap is timed from the request to its first token, with an idle model to evict.
Without a GPU pass --shape tiny: the gateway then restores snapshots, and sleep mode is left out.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import server_setup
from measured_server import Server, wait_for_an_empty_gpu
from server_kinds import KINDS
from server_setup import ON_GPU, PROJECT, say

TOKENS = 32 if ON_GPU else 4
FIRST_PATH, FIRST_BODY = KINDS["vllm"].first_request


class Model:
    def __init__(self, name: str, package: str, seed: int, args: Any) -> None:
        self.name, self.kind, self.args = name, KINDS[package], args
        self.python = getattr(args, f"{package}_python")
        self.weights = server_setup.generated_model(args, seed, self.python)
        self.flags = server_setup.flags(self.kind, self.weights)
        self.env = server_setup.environment(self.kind, args.work.resolve(), self.python)
        os.makedirs(self.env["HOME"], exist_ok=True)

    def entry(self) -> dict[str, Any]:
        own = {name: value for name, value in self.env.items() if os.environ.get(name) != value}
        return {self.kind.package: self.flags, "python": self.python, "env": own}

    def launch(self, *flags: str, **env: str) -> Server:
        command = [self.python, *self.kind.normal[1:], *self.flags, *flags]
        log = self.args.work / f"{self.name}.log"
        return Server(command, self.env | env, log, self.args.step_limit)

    def sample(self, server: Any) -> Any:
        self.kind.flush(server)
        return self.kind.sample(server, TOKENS)


class Behind:
    """A server's own routes, through the gateway."""

    def __init__(self, gateway: Server, name: str) -> None:
        self.call = lambda path, body=None: gateway.call(f"/models/{name}{path}", body)


def restarts(models: list[Model]) -> tuple[dict[str, Any], list[float]]:
    """Each model's own tokens, and the times from SIGTERM to the next one's first token."""
    expected, seconds, old = {}, [], None
    with ExitStack() as servers:
        for model in models:
            began = time.perf_counter()
            if old:
                old.terminate()
            server = servers.enter_context(closing(model.launch()))
            server.first_token(*model.kind.first_request)
            seconds += [time.perf_counter() - began] if old else []
            server.wait_until_healthy()
            expected[model.name], old = model.sample(server), server
    if len(set(map(str, expected.values()))) < len(models):
        raise SystemExit("WRONG: two models give the same tokens, so a misroute would not show.")
    return expected, seconds


def through_gateway(gateway: Server, models: list[Model], expected: Any, args: Any) -> Any:
    def check(model: Model) -> None:
        if model.sample(Behind(gateway, model.name)) != expected[model.name]:
            raise SystemExit(f"WRONG: the tokens of {model.name} are not a normal launch's.")

    def keep_busy(model: Model) -> int:
        end, rounds = time.monotonic() + args.seconds, 0
        while time.monotonic() < end:
            check(model)
            rounds += 1
        return rounds

    gateway.first_token("/health", None)
    seconds: dict[str, list[float]] = {model.name: [] for model in models}
    # The first round restores each model, and the second brings each back to the GPU.
    for model in models * (2 + args.runs):
        time.sleep(1)
        began = time.perf_counter()
        gateway.call(FIRST_PATH, {**FIRST_BODY, "model": model.name})
        seconds[model.name].append(time.perf_counter() - began)
        states = [it["state"] for it in gateway.call("/status")["models"]]
        say(f"{model.name}: {seconds[model.name][-1]:.3f} s {states}")
        if states.count("awake") != 1:
            raise SystemExit("More than one model fits, so this is no swap.")
        check(model)
    with ThreadPoolExecutor() as threads:
        rounds = list(threads.map(keep_busy, models))
    return {
        "swap": statistics.median(it for each in seconds.values() for it in each[2:]),
        "by model": {name: statistics.median(each[2:]) for name, each in seconds.items()},
        "right answers under load": rounds,
        "wakes": [it["wakes"] for it in gateway.call("/status")["models"]],
    }


def sleep_mode(args: Any) -> float:
    with ExitStack() as stack:
        servers, seconds = [], []
        for seed in (1, 2):
            model = Model(f"sleep-mode-{seed}", "vllm", seed, args)
            launched = model.launch("--enable-sleep-mode", VLLM_SERVER_DEV_MODE="1")
            servers.append(server := stack.enter_context(closing(launched)))
            server.first_token(FIRST_PATH, FIRST_BODY)
            server.call("/sleep?level=1", {})
        servers[0].call("/wake_up", {})
        for old, new in itertools.pairwise(servers * (1 + args.runs)):
            time.sleep(1)
            began = time.perf_counter()
            old.call("/sleep?level=1", {})
            new.call("/wake_up", {})
            new.call(FIRST_PATH, FIRST_BODY)
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = server_setup.parser(__doc__, needs_shape=True)
    for package in KINDS:
        parser.add_argument(f"--{package}-python", default=f"{PROJECT}/.tools/{package}/bin/python")
    parser.add_argument("--runs", type=int, default=5, help="swaps to each model")
    parser.add_argument("--seconds", type=float, default=60, help="of load on all three")
    parser.add_argument("--step-limit", type=float, default=900, help="seconds for one server")
    args = parser.parse_args()
    kinds = {"one": "sglang", "two": "sglang", "three": "vllm"}
    models = [Model(name, kinds[name], seed, args) for seed, name in enumerate(kinds)]
    config: dict[str, Any] = {"store": str(Path(args.store or args.work).resolve() / "swap")}
    config |= {"max_awake": None if ON_GPU else 1, "models": {it.name: it.entry() for it in models}}
    (file := args.work.resolve() / "models.yaml").write_text(json.dumps(config))

    # The build comes first, so that all launches have the same compile caches.
    cli, env = [sys.executable, "-m", "ray_ckpt.cli"], {**os.environ, "RAY_CKPT_MODE": "require"}
    with (args.work / "build.log").open("wb") as log:
        subprocess.run([*cli, "build", file], cwd="/", stdout=log, stderr=log, check=True)
    expected, seconds = restarts(models)
    print(json.dumps({"restart, with warm compile caches": seconds}), flush=True)
    wait_for_an_empty_gpu()
    command, log_file = [*cli, "serve", str(file)], args.work / "gateway.log"
    with closing(Server(command, env, log_file, args.step_limit)) as gateway:
        print(json.dumps({"gateway": through_gateway(gateway, models, expected, args)}), flush=True)
    if ON_GPU:
        wait_for_an_empty_gpu()
        print(json.dumps({"vLLM's sleep mode": sleep_mode(args)}))


if __name__ == "__main__":
    main()
