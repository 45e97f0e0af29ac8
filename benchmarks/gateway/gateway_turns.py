"""Models take turns on one GPU through the gateway, and keep their conversations.

The first runs on vLLM and the others on SGLang, with the default share of GPU memory. Each time is
from a request to its first token. The steps run in the order given, on one gateway:

  resident    Swaps between resident models, with a short request and with a long conversation.
  pressure    One model fills its KV cache until the others begin to give way, and they then wake.
  arrival     A request arrives while another model generates. That text must stay the same.
  throughput  Each model alone after those swaps, against its normal launch.
  turns       All models take turns under load. A request that runs alone must give the same tokens.
  ram         Like `resident`, after the file has been reloaded with `keep_resident: false`.

Without a GPU, the gateway stops a model to make room, so this only shows that the benchmark runs.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.gateway import gateway_swap
from benchmarks.gateway.gateway_swap import ServerBehindGateway
from benchmarks.report import Report, add_time_limit
from benchmarks.servers import served_model
from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU, Server, gpu_mib
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import Results, early_and_late, say

STEPS = ("resident", "pressure", "arrival", "throughput", "turns", "ram")
_TIME_SLICE = 5  # the gateway's default


def _throughput(model: ServedModel, server: Any) -> list[float]:
    """Tokens a second, for prompts that no earlier request has cached."""
    batch, length, tokens = (64, 128, 256) if ON_GPU else (4, 16, 16)
    rates = []
    for _ in range(4):
        began = time.perf_counter()
        count = model.kind.generate(server, prompts(batch, length, random.Random()), tokens)
        rates.append(count / (time.perf_counter() - began))
    return rates[1:]


class Steps:
    def __init__(self, gateway: Server, models: dict[str, ServedModel], args: Any) -> None:
        self.gateway = gateway
        self.models = models
        self.args = args
        self.samples: Results = {}
        self.normal_rates: dict[str, list[float]] = {}
        self.reload: Callable[..., None]

    def check(self, name: str) -> None:
        sample = self.models[name].sample(ServerBehindGateway(self.gateway, name))
        if sample != self.samples.setdefault(name, sample):
            raise SystemExit(f"WRONG: {name} gave {sample}, and not {self.samples[name]}.")

    def resident(self) -> Results:
        return self._swaps("resident")

    def ram(self) -> Results:
        self.reload(keep_resident=False)
        try:
            return self._swaps("standby")
        finally:
            self.reload()

    def pressure(self) -> Results:
        first, second = list(self.models)[:2]
        results = {}
        for filling, resident in ((first, second), (second, first)):
            self.check(resident)
            self._timed(filling, [200])
            whole = self._status()[resident]["gpu_bytes"]
            count = 0
            while ON_GPU and count < 50 and self._status()[resident]["gpu_bytes"] >= whole:
                self._timed(filling, prompts(1, self.args.conversation // 2, random.Random())[0])
                count += 1
            left = self._status()[resident]["gpu_bytes"]
            swap = self._timed(resident, [200])[0]
            results[resident] = {"prompts": count, "GPU bytes": [whole, left], "swap": swap}
            self.check(resident)
            self.check(filling)
        return results

    def arrival(self) -> Results:
        results = {}
        names = list(self.models)
        for busy, other in (names[:2], names[1::-1]):
            expected = self._complete(busy, [200], self.args.generated, is_new=True)
            self._complete(other, [200], 1)
            with ThreadPoolExecutor() as threads:
                long = threads.submit(self._complete, busy, [200], self.args.generated, True)
                time.sleep(0.5)
                waits = []
                while not long.done():
                    waits.append(self._timed(other, [200])[0])
                    time.sleep(0.5)
            if long.result() != expected:
                raise SystemExit(f"WRONG: the pauses have changed the text of {busy}.")
            results[busy] = {
                "waits": waits,
                "longest, less the time slice": max(waits) - _TIME_SLICE,
            }
        return results

    def throughput(self) -> Results:
        results = {}
        for name, model in self.models.items():
            rate = statistics.median(_throughput(model, ServerBehindGateway(self.gateway, name)))
            results[name] = {"tokens a second": rate}
            if normal := self.normal_rates.get(name):
                results[name]["share of a normal launch's"] = rate / statistics.median(normal)
        return results

    def turns(self) -> Results:
        """Each turn has a burst of requests, which may be paused, and one that is checked."""
        self.reload(time_slice=0)
        names = list(self.models)
        draw = random.Random(0)
        usage = []

        def burst(name: str) -> None:
            rows = prompts(8, draw.randrange(16, 1024 if ON_GPU else 32), draw)
            server = ServerBehindGateway(self.gateway, name)
            if self.models[name].kind.generate(server, rows, 32) != 8 * 32:
                raise SystemExit(f"WRONG: a request to {name} was cut short.")

        with ThreadPoolExecutor() as threads:
            for turn in range(self.args.turns):
                name = names[turn % len(names)]
                load = threads.submit(burst, names[(turn + 1) % len(names)])
                self.check(name)
                load.result()
                if turn % len(names) == 0:
                    usage.append((gpu_mib(), *self.gateway.usage()))
        self.reload()
        wakes = sum(row["wakes"] for row in self._status().values())
        return {"wakes so far": wakes, **early_and_late(("GPU MiB", "host MiB", "fds"), usage)}

    def _swaps(self, state: str) -> Results:
        names = list(self.models)[:2]
        short = {name: [200] for name in names}
        long = dict(zip(names, prompts(2, self.args.conversation, random.Random()), strict=True))
        results: Results = {}
        for label, texts in (("short", short), ("conversation", long)):
            expected = {}
            results[label] = {name: {"each": []} for name in names}
            for name in names:
                results[label][name]["new"] = self._timed(name, texts[name])[0]
                self._timed(name, texts[name])
                results[label][name]["no swap"], expected[name] = self._timed(name, texts[name])
            for name in names * self.args.runs:
                time.sleep(0.3)
                if (found := self._status()[name]["state"]) != state and ON_GPU:
                    say(f"{name} is {found}, and not {state}")
                    results[label][name].setdefault("other states", []).append(found)
                seconds, answer = self._timed(name, texts[name])
                if answer != expected[name] and ON_GPU:
                    raise SystemExit(f"WRONG: {name} gave {answer}, and not {expected[name]}.")
                results[label][name]["each"].append(seconds)
            for row in results[label].values():
                row["median"] = statistics.median(row["each"])
            results[label]["GPU bytes"] = [it["gpu_bytes"] for it in self._status().values()]
            say(f"{state}, {label}: {results[label]}")
        for name in names:
            self.check(name)
        return results

    def _timed(self, name: str, prompt: list[int]) -> tuple[float, Any]:
        began = time.perf_counter()
        answer = self._complete(name, prompt, 1)
        return time.perf_counter() - began, answer

    def _complete(self, name: str, prompt: list[int], tokens: int, is_new: bool = False) -> Any:
        """Returns the log-probability of each token."""
        body = {"model": name, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 1}
        if is_new:
            body["cache_salt"] = os.urandom(8).hex()
        (choice,) = self.gateway.call("/v1/completions", body)["choices"]
        return choice["logprobs"]["token_logprobs"]

    def _status(self) -> dict[str, Results]:
        return {row["name"]: row for row in self.gateway.call("/status")["models"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    gateway_swap.add_python_arguments(parser)
    add_time_limit(parser)
    parser.set_defaults(step_limit=3600, one_gpu=None, default_kernels=True)
    add = parser.add_argument
    add("--steps", default=",".join(STEPS))
    add("--models", type=int, default=3, choices=range(2, 9), metavar="COUNT")
    add("--runs", type=int, default=15, help="swaps to each of the first two models")
    add("--conversation", type=int, default=50_000, help="its length in tokens")
    add("--generated", type=int, default=8000, help="tokens of the long generation")
    add("--turns", type=int, default=500)
    add(
        "--quick",
        action="store_true",
        help="compile nothing, take no snapshots, and compare with each server's own first answer",
    )


def run(args: argparse.Namespace) -> Results:
    chosen = served_model.chosen_steps(args.steps, STEPS)
    report = Report(args)
    models = gateway_swap.make_models(args, ranks=1)
    context = max(args.conversation, args.generated) + 2048
    for model in models.values():
        model.flags += [model.kind.override_flag, json.dumps({"max_position_embeddings": context})]
        if args.quick and ON_GPU:
            model.flags += model.kind.quick_flags.split()
            model.env |= model.kind.small_env
    mode = "restore" if args.quick else "require"
    store = served_model.empty_store(args) if args.quick else served_model.store(args)

    def write(**settings: Any) -> str:
        limit = {} if ON_GPU else {"max_awake": 1}
        return gateway_swap.write_models_file(models, args, store=store, **limit, **settings)

    normal = {}
    if not args.quick:
        subprocess.run(
            [*gateway_swap.CLI, "build", write()], cwd="/", stdout=sys.stderr, check=True
        )
        for name, it in models.items():
            normal[name] = it.normal_launch("warm", lambda server, it=it: _throughput(it, server))
    with gateway_swap.serving(write(), mode, args) as gateway:
        steps = Steps(gateway, models, args)
        steps.samples = {name: launch["sample"] for name, launch in normal.items()}
        steps.normal_rates = {name: launch["throughput"] for name, launch in normal.items()}

        def reload(**settings: Any) -> None:
            write(**settings)
            gateway.call("/admin/reload", {})

        steps.reload = reload
        gateway.first_token("/health", None)
        for name in list(models) * 3:  # a start, a first wake, and a first swap between residents
            steps.check(name)
            say(f"{name} has answered after {gateway.elapsed():.1f} s")
        gateway_swap.require_distinct(list(steps.samples.values()))
        for step in chosen:
            say(f"== {step}")
            with report.guarded():  # the other steps are still worth their time on a GPU
                report.add({step: getattr(steps, step)()})
    return report.results
