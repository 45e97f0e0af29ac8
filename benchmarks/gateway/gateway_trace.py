"""Replays a trace through the gateway, spread over models by a Zipf law, and draws who was awake.

Its servers are small ones that take 20 ms a token, unless --file names a file of models.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.shared import Results
from ray_ckpt.serve.autoscaling.simulator.model import Service
from ray_ckpt.serve.autoscaling.simulator.trace import read_trace
from tests.support.gateway import Gateway, small
from tests.support.servers import node

TOKEN_SECONDS = Service().generated_token_s
COLOURS = {
    "awake": "#2b6cb0",
    "changing": "#ed8936",
    "resident": "#63b3ed",
    "standby": "#bee3f8",
    "asleep": "#edf2f7",
}


async def replay(url, requests, is_small):
    """Returns each request's wait for its first byte, and samples of the models' states."""
    began, samples = time.monotonic(), []

    async def send(session, arrival, name, tokens):
        await asyncio.sleep(began + arrival - time.monotonic())
        body = {"model": name, "prompt": "Count:", "max_tokens": tokens, "stream": True}
        body |= {"pause": TOKEN_SECONDS} if is_small else {"ignore_eos": True}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            await response.content.readany()
            wait = time.monotonic() - began - arrival
            await response.read()
        return wait

    async def watch(session):
        while True:
            async with session.get("/status") as response:
                rows = (await response.json())["models"]
            states = {it["name"]: "changing" if it["target"] else it["state"] for it in rows}
            samples.append((time.monotonic() - began, states))
            await asyncio.sleep(0.1)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        watcher = asyncio.create_task(watch(session))
        waits = await asyncio.gather(*(send(session, *it) for it in requests))
        watcher.cancel()
    return waits, samples


def draw(names, requests, samples, path):
    from matplotlib import pyplot
    from matplotlib.patches import Patch

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 1.2 + 0.3 * len(names)), layout="constrained")
    for row, name in enumerate(names):
        steps = [(at, end, seen[name]) for (at, seen), (end, _) in itertools.pairwise(samples)]
        for state, run in itertools.groupby(steps, lambda step: step[2]):
            if state in COLOURS:
                times = [at for step in run for at in step[:2]]
                span = times[0], times[-1] - times[0]
                axes.broken_barh([span], (row - 0.3, 0.5), color=COLOURS[state], linewidth=0)
        arrivals = sorted({round(at) for at, model, _ in requests if model == name})
        axes.plot(arrivals, [row + 0.35] * len(arrivals), "|", color="black", markersize=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Seconds. Ticks mark requests", ylim=(len(names) - 0.4, -0.6))
    shown = {state for _, states in samples for state in states.values()}
    legend = [Patch(color=colour, label=it) for it, colour in COLOURS.items() if it in shown]
    figure.legend(handles=legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", help="as for `ray-ckpt simulate`")
    parser.add_argument("--file", type=Path, help="a file of models, with absolute paths")
    parser.add_argument("--models", type=int, default=8, help="small servers")
    parser.add_argument("--max-awake", type=int, default=3, help="of the small servers")
    parser.add_argument("--zipf", type=float, default=1.5, help="the law's exponent")
    parser.add_argument("--seconds", type=float, default=300, help="of the trace")
    parser.add_argument("--plot", type=Path)


def run(args: argparse.Namespace) -> Results:
    trace = [it for it in read_trace(args.trace, Service()) if it.arrival < args.seconds]
    models = {f"model-{at}": small(f"m{at}") for at in range(1, args.models + 1)}
    config = args.file.read_text() if args.file else {"max_awake": args.max_awake, "models": models}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        gateway = Gateway(folder, config, node(folder))
        gateway.cli("build", gateway.file).check_returncode()
        with gateway:
            names = list(gateway.status())
            weights = [rank**-args.zipf for rank in range(1, len(names) + 1)]
            chosen = random.Random(0).choices(names, weights, k=len(trace))
            requests = [
                (it.arrival, name, min(round(it.duration / TOKEN_SECONDS), 256))
                for it, name in zip(trace, chosen, strict=True)
            ]
            waits, samples = asyncio.run(replay(gateway.url, requests, not args.file))
            wakes = sum(row["wakes"] for row in gateway.status().values())
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    seconds = {"median": cuts[49], "p90": cuts[89], "p99": cuts[98], "longest": max(waits)}
    if args.plot:
        draw(names, requests, samples, args.plot)
    return {"requests": len(waits), "wakes": wakes, "to the first byte": seconds}
