"""Models take turns on one GPU through the gateway, and keep their conversations.

The first runs on vLLM and the others on SGLang, with the default share of GPU memory. Each time is
from a request to its first token. The steps run in the order given, on one gateway:

  short         Swaps with a short request, to a resident model and to one with its weights in RAM.
  conversation  The same with the next turn of a long conversation, which is in RAM too.
  pressure      One model fills its KV cache until the others begin to give way, and they then wake.
  arrival       Requests arrive while another model generates. That text must stay the same.
  throughput    Each model alone after those swaps, against its normal launch.
  turns         All models take turns under load, now and then through RAM.

In each step, requests that run alone must give the tokens and log-probabilities of a normal launch.
Without a GPU, the gateway stops a model to make room, so this only shows that the benchmark runs.
"""

import argparse
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.gateway import gateway_swap
from benchmarks.gateway.gateway_swap import ServerBehindGateway
from benchmarks.report import Report, add_time_limit
from benchmarks.servers import served_model
from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU, Server, gpu_mib
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import Results, early_and_late, say

STEPS = ("short", "conversation", "pressure", "arrival", "throughput", "turns")
_TIME_SLICE = 5  # the gateway's default
_TURNS_BETWEEN_MOVES = 20  # in the step `turns`, one of this many sends its victims to RAM


def short_sample(model: ServedModel, server: Any) -> Any:
    model.kind.flush(server)
    return model.kind.sample(server, 1, 24 if ON_GPU else 4)


def count_wakes(gateway: Server) -> int:
    return sum(row["wakes"] for row in gateway.call("/status")["models"])


def _throughput(model: ServedModel, server: Any) -> list[float]:
    """Tokens a second, for prompts that no earlier request has cached."""
    batch, length, tokens = (64, 128, 256) if ON_GPU else (4, 16, 16)
    rates = []
    for _ in range(8):
        began = time.perf_counter()
        count = model.kind.generate(server, prompts(batch, length, random.Random()), tokens)
        rates.append(count / (time.perf_counter() - began))
    return rates[3:]  # by then the GPU is as warm in one launch as in another


class Steps:
    def __init__(
        self,
        gateway: Server,
        models: dict[str, ServedModel],
        args: argparse.Namespace,
        normal: Results,
        reload: Callable[..., None],
    ) -> None:
        """`reload` gives the gateway these settings, and the defaults for all others."""
        self.gateway = gateway
        self.models = models
        self.args = args
        self.normal = normal
        self.reload = reload

    def check(self, name: str) -> None:
        sample = short_sample(self.models[name], ServerBehindGateway(self.gateway, name))
        if sample != (expected := self.normal[name]["sample"]):
            raise SystemExit(f"WRONG: {name} gave {sample}, and not {expected}.")

    def short(self) -> Results:
        return self._swaps([[200], [200]])

    def conversation(self) -> Results:
        return self._swaps(prompts(2, self.args.conversation, random.Random()))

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
                time.sleep(0.25)
                waits = []
                while not long.done():
                    waits.append(self._timed(other, [200])[0])
                    time.sleep(0.25)
            if long.result() != expected:
                raise SystemExit(f"WRONG: the pauses have changed the text of {busy}.")
            if len(long.result()) != self.args.generated:
                raise SystemExit(f"WRONG: the generation of {busy} was cut short.")
            results[busy] = {
                "waits": waits,
                "longest, less the time slice": max(waits) - _TIME_SLICE,
            }
        return results

    def throughput(self) -> Results:
        results = {}
        for name, model in self.models.items():
            rate = statistics.median(_throughput(model, ServerBehindGateway(self.gateway, name)))
            normal = statistics.median(self.normal[name]["throughput"])
            results[name] = {"tokens a second": rate, "share of a normal launch's": rate / normal}
        return results

    def turns(self) -> Results:
        """Each turn has a burst of requests, which may be paused, and one that is checked."""
        names = list(self.models)
        draw = random.Random(0)
        usage = []

        def burst(name: str) -> None:
            rows = prompts(4, draw.randrange(16, 512 if ON_GPU else 32), draw)
            tokens = draw.choice([4, 4, 4, 40])
            server = ServerBehindGateway(self.gateway, name)
            if self.models[name].kind.generate(server, rows, tokens) != 4 * tokens:
                raise SystemExit(f"WRONG: a request to {name} was cut short.")

        before = count_wakes(self.gateway)
        with ThreadPoolExecutor() as threads:
            for turn in range(self.args.turns):
                if (phase := turn % _TURNS_BETWEEN_MOVES) < 2:
                    self.reload(time_slice=0, keep_resident=phase == 1)
                load = threads.submit(burst, names[(turn + 1) % len(names)])
                self.check(names[turn % len(names)])
                load.result()
                if phase == _TURNS_BETWEEN_MOVES - 1 or turn == self.args.turns - 1:
                    usage.append((gpu_mib(), *self.gateway.usage()))
        growth = early_and_late(("GPU MiB", "host MiB", "fds"), usage)
        return {"wakes": count_wakes(self.gateway) - before, **growth, "each": usage}

    def _swaps(self, two_prompts: list[list[int]]) -> Results:
        names = list(self.models)[:2]
        texts = dict(zip(names, two_prompts, strict=True))
        expected = {}
        results: Results = {name: {} for name in names}
        for name in names:
            results[name]["new"] = self._timed(name, texts[name])[0]
            self._timed(name, texts[name])
            results[name]["no swap"], expected[name] = self._timed(name, texts[name])
        for state in ("resident", "standby"):
            each: dict[str, list[float]] = {name: [] for name in names}
            for name, other in [names, names[::-1]] * self.args.runs:
                if state == "standby":
                    self._move_to_ram(name, other)
                time.sleep(0.7 if state == "standby" else 0.3)
                if (found := self._status()[name]["state"]) != state and ON_GPU:
                    raise SystemExit(f"{name} is {found}, and not {state}.")
                seconds, answer = self._timed(name, texts[name])
                if not answer or (answer != expected[name] and ON_GPU):
                    raise SystemExit(f"WRONG: {name} gave {answer}, and not {expected[name]}.")
                each[name].append(seconds)
            for name, seconds_of_each in each.items():
                median = statistics.median(seconds_of_each)
                results[name][state] = {"median": median, "each": seconds_of_each}
                say(f"{name} from {state}: {median:.3f} s")
        for name in names:
            self.check(name)
        return results

    def _move_to_ram(self, name: str, other: str) -> None:
        """Leave `name` on standby and `other` awake, under the default settings."""
        self._complete(name, [200], 1)
        self.reload(keep_resident=False)
        self._complete(other, [200], 1)
        self.reload()

    def _timed(self, name: str, prompt: list[int]) -> tuple[float, Any]:
        began = time.perf_counter()
        answer = self._complete(name, prompt, 1)
        return time.perf_counter() - began, answer

    def _complete(self, name: str, prompt: list[int], tokens: int, is_new: bool = False) -> Any:
        """Returns the log-probability of each token. It asks for a stream, as most clients do."""
        body = {"model": name, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 1, "stream": True}
        if is_new:
            body["cache_salt"] = os.urandom(8).hex()
        lines = self.gateway.call("/v1/completions", body).splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        found = (event["choices"][0]["logprobs"] for event in events)
        return [value for some in found if some for value in some["token_logprobs"]]

    def _status(self) -> dict[str, Results]:
        return {row["name"]: row for row in self.gateway.call("/status")["models"]}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    gateway_swap.add_python_arguments(parser)
    add_time_limit(parser)
    parser.set_defaults(step_limit=3600, one_gpu=None, default_kernels=True)
    add = parser.add_argument
    add("--models", type=int, default=3, choices=range(2, 9), metavar="COUNT")
    add("--conversation", type=int, default=50_000, help="the longest prompt, in tokens")


def make_models(args: argparse.Namespace) -> dict[str, ServedModel]:
    models = gateway_swap.make_models(args, ranks=1)
    override = json.dumps({"max_position_embeddings": args.conversation + 2048})
    for model in models.values():
        model.flags += [model.kind.override_flag, override]
    return models


def write_models_file(models: dict[str, ServedModel], args: Any, **settings: Any) -> str:
    settings |= {} if ON_GPU else {"max_awake": 1}
    return gateway_swap.write_models_file(models, args, store=served_model.store(args), **settings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--steps", default=",".join(STEPS))
    add("--runs", type=int, default=15, help="swaps to each of the first two models")
    add("--generated", type=int, default=8000, help="tokens of the long generation")
    add("--turns", type=int, default=500)


def _normal_launch(model: ServedModel) -> Results:
    """Its results are kept, so that the steps can be spread over several runs."""
    return model.saved("turns") or model.normal_launch(
        "turns", partial(_throughput, model), partial(short_sample, model)
    )


def run(args: argparse.Namespace) -> Results:
    chosen = served_model.chosen_steps(args.steps, STEPS)
    report = Report(args)
    models = make_models(args)
    write = partial(write_models_file, models, args)

    def reload(**settings: Any) -> None:
        write(**settings)
        gateway.call("/admin/reload", {})

    gateway_swap.build(write())
    normal = {name: _normal_launch(model) for name, model in models.items()}
    gateway_swap.require_distinct([launch["sample"] for launch in normal.values()])
    with gateway_swap.serving(write(), "require", args) as gateway:
        steps = Steps(gateway, models, args, normal, reload)
        gateway.first_token("/health", None)
        for name in list(models) * 3:  # a start, a first wake, and a first swap between residents
            steps.check(name)
            say(f"{name} has answered after {gateway.elapsed():.1f} s")
        for step in chosen:
            say(f"== {step}, after {gateway.elapsed():.0f} s")
            with report.guarded():  # the other steps are still worth their time on a GPU
                reload()
                report.add({step: getattr(steps, step)()})
    return report.results
