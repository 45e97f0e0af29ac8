"""Replays a trace through the gateway, spread over models by a Zipf law, and draws who was awake.

Its servers are small ones that take 20 ms a token. `gateway_crowd` replays a trace over real ones.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.gateway import trace_requests
from benchmarks.shared import Results
from tests.support.gateway import Gateway, small
from tests.support.servers import node

TOKEN_SECONDS = 0.02
COLOURS = {
    "awake": "#2b6cb0",
    "changing": "#ed8936",
    "resident": "#63b3ed",
    "standby": "#bee3f8",
    "asleep": "#edf2f7",
}


async def replay(url, requests, make_body, watch):
    """Returns each request's wait for its first byte, and samples of the models' states."""
    bodies = [{"model": it.model, "stream": True, **make_body(it)} for it in requests]
    began, samples = time.monotonic(), []

    async def send(session, arrival, body):
        await asyncio.sleep(began + arrival - time.monotonic())
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            await response.content.readany()
            wait = time.monotonic() - began - arrival
            await response.read()
        return wait

    async def sample_states(session):
        while watch:
            async with session.get("/status") as response:
                rows = (await response.json())["models"]
            states = {it["name"]: "changing" if it["target"] else it["state"] for it in rows}
            samples.append((time.monotonic() - began, states))
            await asyncio.sleep(0.1)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        watcher = asyncio.create_task(sample_states(session))
        pairs = zip(requests, bodies, strict=True)
        waits = await asyncio.gather(*(send(session, it.arrival, body) for it, body in pairs))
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
        arrivals = sorted({round(it.arrival) for it in requests if it.model == name})
        axes.plot(arrivals, [row + 0.35] * len(arrivals), "|", color="black", markersize=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Seconds. Ticks mark requests", ylim=(len(names) - 0.4, -0.6))
    shown = {state for _, states in samples for state in states.values()}
    legend = [Patch(color=colour, label=it) for it, colour in COLOURS.items() if it in shown]
    figure.legend(handles=legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trace_requests.add_arguments(parser, seconds=300)
    parser.add_argument("--models", type=int, default=8)
    parser.add_argument("--max-awake", type=int, default=3)
    parser.add_argument("--plot", type=Path)


def _body(request: trace_requests.TraceRequest) -> Results:
    tokens = min(request.generated_tokens, 256)
    return {"prompt": "Count:", "max_tokens": tokens, "pause": TOKEN_SECONDS}


def run(args: argparse.Namespace) -> Results:
    models = {f"model-{at}": small(f"m{at}") for at in range(1, args.models + 1)}
    requests = trace_requests.read(args, list(models))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        gateway = Gateway(folder, {"max_awake": args.max_awake, "models": models}, node(folder))
        gateway.cli("build", gateway.file).check_returncode()
        with gateway:
            waits, samples = asyncio.run(replay(gateway.url, requests, _body, watch=True))
            wakes = sum(row["wakes"] for row in gateway.status().values())
    if args.plot:
        draw(list(models), requests, samples, args.plot)
    seconds = trace_requests.percentiles(waits)
    return {"requests": len(waits), "wakes": wakes, "to the first byte": seconds}
