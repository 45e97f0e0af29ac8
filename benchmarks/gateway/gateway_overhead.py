"""What the gateway adds to an awake model: the same small server, direct and behind it.

The server is a plain command, so its requests also pass through the launcher's TCP relay. Those of
SGLang and vLLM do not. The gateway and that relay have one core, and the client and the server
share another, also when they talk directly. The gateway is timed under the server's own name for
the model, and under another name, which it must write into each event.

A swap is timed between two small servers that use no GPU, so the gateway stops one and restores
the other. gateway_swap times the swap of real models.
"""

import argparse
import asyncio
import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop

from benchmarks.shared import Results
from tests.support.gateway import SMALL_SERVER, Gateway, small
from tests.support.ports import free_port
from tests.support.servers import node
from tests.support.waiting import eventually

# Streams at once, and seconds between their tokens. The second is an 8B model's rate on an H200.
LOADS = {"1 stream": (1, 0.005), "64 streams": (64, 0.007), "64 streams, no pause": (64, 0)}
OWN_NAMES = {"a": "org/a-1B", "b": "org/b-1B"}  # what each small server calls its model


class Way(NamedTuple):
    """One way to reach the server."""

    url: str
    model: str
    proxy: list[psutil.Process]  # the processes between the client and the server


def first_bytes(url, model, count):
    body = json.dumps({"model": model, "prompt": "word " * 200, "stream": True, "max_tokens": 1})
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        for _ in range(count):
            began = time.perf_counter()
            connection.request("POST", "/v1/completions", body.encode())
            response = connection.getresponse()
            assert response.read(1) == b"d", response.read()
            yield time.perf_counter() - began
            response.read()


async def tokens_a_second(url, model, streams, pause, tokens):
    body = {"model": model, "stream": True, "max_tokens": tokens, "pause": pause}

    async def stream(session):
        async with session.post(f"{url}/v1/completions", json=body) as response:
            lines = sum([data.count(b"\n") async for data in response.content.iter_any()])
        assert lines == 2 * (tokens + 1)

    async with aiohttp.ClientSession() as session:
        began = time.perf_counter()
        await asyncio.gather(*(stream(session) for _ in range(streams)))
        return streams * tokens / (time.perf_counter() - began)


def pin(processes, core):
    for process in processes:
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


def place(pid, cores):
    """Puts a proxy and its servers on their cores, and returns the proxy's own processes."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    servers = [it for it in family if it.cmdline()[2:3] == [str(SMALL_SERVER)]]
    own = [it for it in family if it not in servers]
    assert servers, "the proxy has no server"
    pin(own, cores[0])
    pin(servers, cores[1])
    return own


def cpu_seconds(processes):
    return sum(sum(it.cpu_times()[:2]) for it in processes if it.is_running())


def compare(ways, args):
    """The ways take turns, so that a change in the machine's speed affects them all."""
    seconds = {name: [] for name in ways}
    for _ in range(args.rounds):
        for name, way in ways.items():
            seconds[name] += first_bytes(way.url, way.model, args.requests)
    results = {"ms to the first byte": {k: statistics.median(v) * 1e3 for k, v in seconds.items()}}
    for title, (streams, pause) in LOADS.items():
        tokens = args.tokens if pause else 8 * args.tokens  # or it would be over in a moment
        rates = {name: [] for name in ways}
        cpu = dict.fromkeys(ways, 0)
        for _ in range(args.rounds):
            for name, way in ways.items():
                before = cpu_seconds(way.proxy)
                rates[name].append(
                    uvloop.run(tokens_a_second(way.url, way.model, streams, pause, tokens))
                )
                cpu[name] += cpu_seconds(way.proxy) - before
        medians = {name: statistics.median(each) for name, each in rates.items()}
        proxies = [name for name in ways if ways[name].proxy]
        count = args.rounds * streams * tokens
        results[title] = {
            "tokens a second": medians,
            "share of direct": {name: medians[name] / medians["direct"] for name in proxies},
            "microseconds of CPU a token": {name: cpu[name] / count * 1e6 for name in proxies},
        }
    return results


def swap_seconds(url, count):
    """From a request for the model that is not running to its first byte."""
    names = [OWN_NAMES["b"], OWN_NAMES["a"]] * count
    return statistics.median(seconds for name in names for seconds in first_bytes(url, name, 1))


def answers(url):
    with suppress(OSError):
        return list(first_bytes(url, OWN_NAMES["a"], 1))


def start_gateway(stack, folder):
    models = {name: small(name, aliases=[own], mode="require") for name, own in OWN_NAMES.items()}
    gateway = Gateway(folder, {"max_awake": 1, "models": models}, node(folder))
    gateway.cli("build", gateway.file).check_returncode()
    stack.enter_context(gateway)
    return gateway.url, gateway.process.pid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=500, help="in each round")
    parser.add_argument(
        "--tokens", type=int, default=256, help="in each stream, and 8 times as many with no pause"
    )
    parser.add_argument(
        "--cores",
        type=int,
        nargs=2,
        default=sorted(os.sched_getaffinity(0))[:2],
        metavar=("GATEWAY", "CLIENT_AND_SERVER"),
        help="the numbers of two cores (default: the first two)",
    )


def run(args: argparse.Namespace) -> Results:
    if len(set(args.cores) & os.sched_getaffinity(0)) < 2:
        raise SystemExit(f"This needs two of the cores {sorted(os.sched_getaffinity(0))}.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        url, pid = start_gateway(stack, folder)
        # The swaps come before any process is kept to one core, and end with the model `a`.
        swap = swap_seconds(url, args.rounds)

        pin([psutil.Process()], args.cores[1])  # the direct server inherits this
        port = free_port()
        direct = stack.enter_context(subprocess.Popen(small("a", port)["command"]))
        stack.callback(direct.kill)
        ways = {"direct": Way(f"http://127.0.0.1:{port}", OWN_NAMES["a"], [])}
        eventually(lambda: answers(ways["direct"].url))
        ways["gateway"] = Way(url, OWN_NAMES["a"], place(pid, args.cores))
        ways["gateway, under another name"] = ways["gateway"]._replace(model="a")
        return compare(ways, args) | {"seconds for a swap": swap}
