"""More models than fit on one GPU take turns through the gateway.

They are copies of the models of `gateway_turns`, whose snapshots they use. First they are asked in
a circle, so that each swap finds its weights in RAM, and a resident has to make room for them. Then
a trace is replayed over them, with prompts of its lengths. The trace is replayed again with whole
swaps, in which a model finishes its requests and then gives up its weights and its KV cache.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time

from benchmarks.gateway import gateway_swap, gateway_trace, gateway_turns, trace_requests
from benchmarks.gateway.gateway_swap import FIRST_BODY, FIRST_PATH, ServerBehindGateway
from benchmarks.report import Report
from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU, Server, wait_for_an_empty_gpu
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import Results, say


def _check_all(gateway: Server, models: dict[str, ServedModel], samples: Results) -> None:
    for name, model in models.items():
        sample = gateway_turns.short_sample(model, ServerBehindGateway(gateway, name))
        if sample != samples.setdefault(model.weights, sample):
            raise SystemExit(f"WRONG: {name} gave {sample}, and not {samples[model.weights]}.")


def _circle(gateway: Server, names: list[str]) -> Results:
    """The first round is not counted, since each model's first wake runs its canary."""
    seconds = []
    for name in names * 3:
        time.sleep(0.7)
        began = time.perf_counter()
        gateway.call(FIRST_PATH, {**FIRST_BODY, "model": name, "stream": True})
        seconds.append(time.perf_counter() - began)
    counted = seconds[len(names) :]
    sizes = [row["gpu_bytes"] for row in gateway.call("/status")["models"]]
    return {"median": statistics.median(counted), "each": counted, "GPU bytes": sizes}


def _replay(gateway: Server, names: list[str], args: argparse.Namespace) -> Results:
    draw = random.Random(0)

    def body(request: trace_requests.TraceRequest) -> Results:
        (prompt,) = prompts(1, request.context_tokens if ON_GPU else 20, draw)
        tokens = request.generated_tokens if ON_GPU else 2
        return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}

    requests = trace_requests.read(args, names)
    before = gateway_turns.count_wakes(gateway)
    waits, _ = asyncio.run(gateway_trace.replay(gateway.url, requests, body, watch=False))
    return {
        "requests": len(waits),
        "wakes": gateway_turns.count_wakes(gateway) - before,
        "to the first token": trace_requests.percentiles(waits),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trace_requests.add_arguments(parser, seconds=120)
    gateway_turns.add_model_arguments(parser)
    parser.add_argument("--copies", type=int, default=8, help="how many models there are in all")


def run(args: argparse.Namespace) -> Results:
    report = Report(args)
    originals = gateway_turns.make_models(args)
    gateway_swap.build(gateway_turns.write_models_file(originals, args))
    copies = itertools.islice(itertools.cycle(originals.items()), args.copies)
    models = {f"{name}-{at}": model for at, (name, model) in enumerate(copies)}
    samples: Results = {}
    for label, settings in (("resident", {}), ("whole swaps", gateway_swap.WHOLE)):
        file = gateway_turns.write_models_file(models, args, **settings)
        wait_for_an_empty_gpu()
        with report.guarded(), gateway_swap.serving(file, "require", args) as gateway:
            gateway.first_token("/health", None)
            _check_all(gateway, models, samples)
            say(f"{label}: all have started after {gateway.elapsed():.1f} s")
            if not settings:
                report.add({"in a circle": _circle(gateway, list(models))})
            _check_all(gateway, models, samples)
            report.add({label: _replay(gateway, list(models), args)})
            _check_all(gateway, models, samples)
    return report.results
