"""Several models take turns on one GPU: through the gateway, and by restarting their servers.

The first runs on vLLM and the others on SGLang. They have different weights and the default share
of GPU memory, so only one fits at a time. A swap is timed from the request to its first token, and
includes putting an idle model to sleep. Without a GPU, give --shape tiny: the gateway then restores
snapshots instead of waking them. No model stays resident: `gateway_turns` times those swaps.

With --ranks, the first two models have that many ranks, and any others have one. No model then has
a snapshot. Those with several ranks go no further than standby, so the driver never checkpoints
them. The normal launches run at the same time as the gateway, so give --small on a GPU.

With --without-root, the swaps are then timed again under a gateway that has no privileges and
cannot get any through sudo, and so has no snapshots. If root runs the benchmark, that gateway runs
as `nobody`, who must be able to read --work and the Python environments.
"""

import argparse
import json
import os
import pwd
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.report import Report, add_time_limit
from benchmarks.servers import served_model
from benchmarks.servers.kinds import KINDS
from benchmarks.servers.process import ON_GPU, Server, wait_for_an_empty_gpu
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import PROJECT, Results, say

CLI = [sys.executable, "-m", "ray_ckpt.cli"]
WHOLE = {"keep_resident": False, "conversation_ram": "0"}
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
    entry = {model.kind.package: model.flags, "python": model.python, "env": env}
    return entry | {"gpus": 1} if model.args.one_gpu else entry


def write_models_file(models: dict[str, ServedModel], args: Any, **settings: Any) -> str:
    entries = {name: models_file_entry(model) for name, model in models.items()}
    file = args.work.resolve() / f"models-{args.label}.yaml"
    file.write_text(json.dumps({**settings, "models": entries}))
    return str(file)


def build(file: str) -> None:
    subprocess.run([*CLI, "build", file], cwd="/", stdout=sys.stderr, check=True)


def serving(file: str, mode: str, args: Any, wrapper: tuple[str, ...] = ()) -> closing[Server]:
    env = {**os.environ, "RAY_CKPT_MODE": mode}
    log = args.work / f"gateway-{args.label}.log"
    return closing(Server([*wrapper, *CLI, "serve", file], env, log, args.step_limit))


def require_standby_only(model: ServedModel, status: Results) -> None:
    """Stop before the pool can ask a model with several ranks to give up its contexts."""
    if status["gpus"] and model.ranks > 1 and not status["must_keep_context"]:
        raise SystemExit(f"The pool would let the driver checkpoint this model: {status}")


def time_swaps(
    gateway: Server,
    models: dict[str, ServedModel],
    expected: Results,
    args: Any,
    add: Callable[[Results], None],
) -> None:
    """`expected` has each model's sample. For a model that it lacks, its first sample is added."""

    def check(name: str) -> None:
        sample = models[name].sample(ServerBehindGateway(gateway, name))
        if sample != expected.setdefault(name, sample):
            raise SystemExit(f"WRONG: {name} gave {sample}, and not {expected[name]}.")

    def keep_busy(name: str) -> int:
        end = time.monotonic() + args.seconds
        rounds = 0
        while time.monotonic() < end:
            check(name)
            rounds += 1
        return rounds

    gateway.first_token("/health", None)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # Two rounds are not counted: the first starts each model, and the second is its first wake.
    for name in list(models) * (2 + args.runs):
        time.sleep(1)
        began = time.perf_counter()
        gateway.call(FIRST_PATH, {**FIRST_BODY, "model": name})
        seconds[name].append(time.perf_counter() - began)
        status = {it["name"]: it for it in gateway.call("/status")["models"]}
        states = [it["state"] for it in status.values()]
        say(f"{name}: {seconds[name][-1]:.3f} s {states}")
        require_standby_only(models[name], status[name])
        if states.count("awake") != 1:
            raise SystemExit("More than one model fits on the GPU, so no swap took place.")
        check(name)
        counted = [it for each in seconds.values() for it in each[2:]]
        add(
            {
                "swap": statistics.median(counted) if counted else None,
                "each swap": {name: each[2:] for name, each in seconds.items()},
                "start and first wake": {name: each[:2] for name, each in seconds.items()},
                "states": states,
            }
        )
    threads = ThreadPoolExecutor()
    try:
        add({"right answers under load": list(threads.map(keep_busy, models))})
    finally:
        threads.shutdown(wait=False)  # after an error, they end once the gateway has
    rows = gateway.call("/status")["models"]
    add({"wakes": [it["wakes"] for it in rows]})
    add({"GPU bytes": [it["gpu_bytes"] for it in rows]})


def require_distinct(samples: list[Any]) -> None:
    if len(set(map(str, samples))) < len(samples):
        raise SystemExit("WRONG: two models give the same tokens, so a misroute would not show.")


def swap_with_snapshots(models: dict[str, ServedModel], args: Any, report: Report) -> None:
    max_awake = None if ON_GPU and not args.small else 1
    file = write_models_file(
        models, args, store=served_model.store(args), max_awake=max_awake, **WHOLE
    )
    for model in models.values():
        model.compile_before_capture()
    build(file)
    normal = [model.reference() for model in models.values()]
    expected = {name: launch["sample"] for name, launch in zip(models, normal, strict=True)}
    require_distinct(list(expected.values()))
    # A restart ends the previous model's server, and launches the next.
    restarts = [normal[at - 1]["exit"] + launch["first_token"] for at, launch in enumerate(normal)]

    wait_for_an_empty_gpu()
    with serving(file, "require", args) as gateway:
        time_swaps(gateway, models, expected, args, report.add)
    report.add({"restart with warm compile caches": restarts})
    if args.without_root:
        with report.guarded():
            swap_without_root(models, expected, max_awake, args, report)


@contextmanager
def without_privileges(folders: list[Path]) -> Iterator[tuple[str, ...]]:
    """Yields the words that run a command with no privileges, as a user who owns `folders`."""
    wrapper = ("setpriv", "--no-new-privs", "--inh-caps=-all")  # sudo then refuses to run
    if os.geteuid() != 0:
        yield wrapper
        return
    user = pwd.getpwnam("nobody")
    subprocess.run(["chown", "-R", f"{user.pw_uid}:{user.pw_gid}", *folders], check=True)
    try:
        yield (*wrapper, f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups")
    finally:
        subprocess.run(["chown", "-R", "0:0", *folders], check=True)


def swap_without_root(
    models: dict[str, ServedModel],
    expected: Results,
    max_awake: int | None,
    args: Any,
    report: Report,
) -> None:
    """The models keep their compile caches, so that they give the same tokens as with root."""
    args = argparse.Namespace(**{**vars(args), "label": f"{args.label}-without-root"})
    home = args.work.resolve() / f"home-{args.label}"
    home.mkdir(exist_ok=True)
    for model in models.values():
        model.env["RAY_CKPT_CACHE_DIR"] = str(home / "node-cache")
    file = write_models_file(
        models, args, store=str(home / "snapshots"), max_awake=max_awake, **WHOLE
    )
    results: Results = {}

    def add(more: Results) -> None:
        results.update(more)
        report.add({"without root": results})

    wait_for_an_empty_gpu()
    own = ("env", f"HOME={home}", f"RAY_CKPT_CACHE_DIR={home}/node-cache")
    with (
        without_privileges([home, *{it.compile_caches for it in models.values()}]) as wrapper,
        serving(file, "auto", args, (*wrapper, *own)) as gateway,
    ):
        time_swaps(gateway, models, expected, args, add)
        origins = [it["origin"] for it in gateway.call("/status")["models"]]
    add(
        {
            "origins": origins,
            "swap, as a multiple of root's": results["swap"] / report.results["swap"],
        }
    )
    if {"captured", "restored"} & set(origins):
        raise SystemExit("A model had a snapshot, so the gateway was not without privileges.")


def swap_several_ranks(models: dict[str, ServedModel], args: Any, report: Report) -> None:
    store = served_model.empty_store(args)
    file = write_models_file(
        models, args, store=store, mode="restore", max_awake=1, idle_seconds="never"
    )
    args.step_limit = report.seconds_left()
    samples: Results = {}
    report.add({"ranks": [model.ranks for model in models.values()], "samples": samples})
    report.add({"equal to a normal launch": "not compared"})
    with ThreadPoolExecutor(len(models)) as threads:
        normal = {name: threads.submit(model.normal_sample) for name, model in models.items()}
        with report.guarded(), serving(file, "restore", args) as gateway:
            time_swaps(gateway, models, samples, args, report.add)
        with report.guarded():
            equal = {name: normal[name].result() == samples[name] for name in samples}
            report.add({"equal to a normal launch": equal})
            require_distinct(list(samples.values()))
            if not all(equal.values()):
                report.fail("WRONG: the tokens are not a normal launch's.")


def make_models(args: argparse.Namespace, ranks: int) -> dict[str, ServedModel]:
    """Only the first two have several `ranks`."""
    options = vars(args)
    models = {}
    for seed in range(args.models):
        package = "sglang" if seed else "vllm"
        python = options[f"{package}_python"], options[f"{package}_pythonpath"]
        count = ranks if seed < 2 else 1
        models[f"{package}-{seed}"] = ServedModel(package, args, seed, *python, count)
    return models


def add_python_arguments(parser: argparse.ArgumentParser) -> None:
    for package in KINDS:
        parser.add_argument(f"--{package}-python", default=f"{PROJECT}/.tools/{package}/bin/python")
        parser.add_argument(f"--{package}-pythonpath", help="PYTHONPATH for that server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    served_model.add_rank_arguments(parser)
    add_time_limit(parser)
    add_python_arguments(parser)
    parser.add_argument("--models", type=int, default=3, choices=range(2, 9), metavar="COUNT")
    parser.add_argument("--runs", type=int, default=5, help="swaps to each model")
    parser.add_argument("--seconds", type=float, default=60, help="of load on all models at once")
    parser.add_argument("--without-root", action="store_true", help="time the swaps that way too")


def run(args: argparse.Namespace) -> Results:
    if args.ranks > 1 and args.without_root:
        raise SystemExit("--without-root is for models with one rank.")
    report = Report(args)
    models = make_models(args, args.ranks)
    swap = swap_several_ranks if args.ranks > 1 else swap_with_snapshots
    swap(models, args, report)
    return report.results
