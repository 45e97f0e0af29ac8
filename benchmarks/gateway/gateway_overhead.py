"""What the gateway adds to an awake model: the same small server, direct and behind it.

The server is a plain command, so its requests also pass through the launcher's TCP relay. Those of
SGLang and vLLM do not.
"""

import argparse
import asyncio
import http.client
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from urllib.parse import urlsplit

import aiohttp
import uvloop

from benchmarks.shared import Results
from tests.support.gateway import Gateway, small
from tests.support.ports import free_port
from tests.support.servers import node
from tests.support.waiting import eventually

# Streams at once, and seconds between their tokens. The second is an 8B model's rate on an H200.
LOADS = {"1 stream": (1, 0.005), "64 streams": (64, 0.007), "64 streams, no pause": (64, 0)}


def first_bytes(url, model, count):
    body = json.dumps({"model": model, "prompt": "word " * 200, "stream": True, "max_tokens": 1})
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        for _ in range(count):
            began = time.perf_counter()
            connection.request("POST", "/v1/completions", body.encode())
            response = connection.getresponse()
            assert response.read(1) == b"d"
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


def compare(ways, args):
    """The two take turns, so that a change in the machine's speed affects both."""
    seconds = {way: [] for way in ways}
    results = {}
    for _ in range(args.rounds):
        for way, place in ways.items():
            seconds[way] += first_bytes(*place, args.requests)
    results["ms to the first byte"] = {k: statistics.median(v) * 1e3 for k, v in seconds.items()}
    for name, load in LOADS.items():
        rates = {way: [] for way in ways}
        for _ in range(args.rounds):
            for way, place in ways.items():
                rates[way].append(uvloop.run(tokens_a_second(*place, *load, args.tokens)))
        results[f"tokens a second, {name}"] = {k: statistics.median(v) for k, v in rates.items()}
    return results


def answers(url):
    with suppress(OSError):
        return list(first_bytes(url, "org/a-1B", 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=500, help="in each round")
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")


def run(args: argparse.Namespace) -> Results:
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        Gateway(folder, {"models": {"a": small("a")}}, node(folder)) as gateway,
        subprocess.Popen(small("a", port)["command"]) as direct,
    ):
        try:
            gateway.complete("a").raise_for_status()
            eventually(lambda: answers(f"http://127.0.0.1:{port}"))
            ways = {
                "direct": (f"http://127.0.0.1:{port}", "org/a-1B"),
                "gateway": (gateway.url, "a"),
            }
            return compare(ways, args)
        finally:
            direct.kill()
