"""Three models take turns on one GPU: through the gateway, and by restarts.

    scripts/loopback.py .venv/bin/python benchmarks/gateway_swap.py --work DIR --store RAM \\
        --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Two are SGLang and one is vLLM, with different weights and the default memory share, so that one
fits at a time. A swap is timed from the request to its first token, with an idle model to evict.
Without a GPU pass --shape tiny: the gateway then restores snapshots.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import server_setup
from measured_server import Server, wait_for_an_empty_gpu
from served_model import Model
from server_kinds import KINDS
from server_setup import ON_GPU, PROJECT, say

FIRST_PATH, FIRST_BODY = KINDS["vllm"].first_request
MODELS = {"one": ("sglang", 1), "two": ("sglang", 2), "three": ("vllm", 0)}  # with their seeds


def entry(model: Model) -> dict[str, Any]:
    own = {name: value for name, value in model.env.items() if os.environ.get(name) != value}
    return {model.kind.package: model.flags, "python": model.python, "env": own}


class Behind:
    """A server's own routes, through the gateway."""

    def __init__(self, gateway: Server, name: str) -> None:
        self.call = lambda path, body=None: gateway.call(f"/models/{name}{path}", body)


def through_gateway(gateway: Server, models: dict[str, Model], args: Any) -> Any:
    def check(name: str) -> None:
        if models[name].sample(Behind(gateway, name)) != models[name].normal()["sample"]:
            raise SystemExit(f"WRONG: the tokens of {name} are not a normal launch's.")

    def keep_busy(name: str) -> int:
        end, rounds = time.monotonic() + args.seconds, 0
        while time.monotonic() < end:
            check(name)
            rounds += 1
        return rounds

    gateway.first_token("/health", None)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # The first round restores each model, and the second brings each back to the GPU.
    for name in list(models) * (2 + args.runs):
        time.sleep(1)
        began = time.perf_counter()
        gateway.call(FIRST_PATH, {**FIRST_BODY, "model": name})
        seconds[name].append(time.perf_counter() - began)
        states = [it["state"] for it in gateway.call("/status")["models"]]
        say(f"{name}: {seconds[name][-1]:.3f} s {states}")
        if states.count("awake") != 1:
            raise SystemExit("More than one model fits, so this is no swap.")
        check(name)
    with ThreadPoolExecutor() as threads:
        rounds = list(threads.map(keep_busy, models))
    return {
        "swap": statistics.median(it for each in seconds.values() for it in each[2:]),
        "by model": {name: statistics.median(each[2:]) for name, each in seconds.items()},
        "right answers under load": rounds,
        "wakes": [it["wakes"] for it in gateway.call("/status")["models"]],
    }


def main() -> None:
    parser = server_setup.parser(__doc__, needs_shape=True)
    for package in KINDS:
        parser.add_argument(f"--{package}-python", default=f"{PROJECT}/.tools/{package}/bin/python")
    parser.add_argument("--runs", type=int, default=5, help="swaps to each model")
    parser.add_argument("--seconds", type=float, default=60, help="of load on all three")
    parser.add_argument("--step-limit", type=float, default=900, help="seconds for one server")
    args = parser.parse_args()
    models = {
        name: Model(package, seed, args, getattr(args, f"{package}_python"))
        for name, (package, seed) in MODELS.items()
    }
    config: dict[str, Any] = {"store": server_setup.store(args), "max_awake": None if ON_GPU else 1}
    config["models"] = {name: entry(model) for name, model in models.items()}
    (file := args.work.resolve() / "models.yaml").write_text(json.dumps(config))

    cli, env = [sys.executable, "-m", "ray_ckpt.cli"], {**os.environ, "RAY_CKPT_MODE": "require"}
    with (args.work / "build.log").open("wb") as log:
        subprocess.run([*cli, "build", file], cwd="/", stdout=log, stderr=log, check=True)
    normal = [model.normal() for model in models.values()]
    if len({str(launch["sample"]) for launch in normal}) < len(models):
        raise SystemExit("WRONG: two models give the same tokens, so a misroute would not show.")
    restarts = [normal[at - 1]["exit"] + launch["first_token"] for at, launch in enumerate(normal)]
    print(json.dumps({"restart, with warm compile caches": restarts}), flush=True)
    wait_for_an_empty_gpu()
    command, log_file = [*cli, "serve", str(file)], args.work / "gateway.log"
    with closing(Server(command, env, log_file, args.step_limit)) as gateway:
        print(json.dumps({"gateway": through_gateway(gateway, models, args)}), flush=True)


if __name__ == "__main__":
    main()
