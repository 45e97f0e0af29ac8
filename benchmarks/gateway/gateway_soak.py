"""Many small servers and clients through one gateway, while servers and launchers are killed.

It fails on a misrouted or lost request, a starved model, growing memory or a process left behind.
A request may fail only if its server was killed, and it was sent before the server's sandbox ended.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil
import uvloop

from benchmarks.shared import Results, early_and_late
from tests.support.gateway import SMALL_SERVER, Gateway, small
from tests.support.servers import gone, node
from tests.support.waiting import eventually

STARVED_SECONDS = 120
NOTICE_SECONDS = 5  # from a kill to the failure of its requests


class Soak:
    def __init__(self, gateway, names, args):
        self.gateway = gateway
        self.names = names
        self.args = args
        self.draw = random.Random(0)
        self.end = time.monotonic() + args.seconds
        self.served = Counter()
        self.waits = []
        self.misrouted = []
        self.failures = []
        self.kills = []
        self.usage = []

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(STARVED_SECONDS)
        async with aiohttp.ClientSession(
            self.gateway.url, connector=connector, timeout=timeout
        ) as s:
            clients = (self.client(s) for _ in range(self.args.clients))
            await asyncio.gather(*clients, asyncio.to_thread(self.kill_and_measure))

    async def client(self, session):
        weights = [1 / rank for rank in range(1, len(self.names) + 1)]
        while (began := time.monotonic()) < self.end:
            (name,) = self.draw.choices(self.names, weights)
            try:
                await self.request(session, name, began)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                self.failures.append((name, began, time.monotonic(), repr(error)[:300]))

    async def request(self, session, name, began):
        prompt, tokens = uuid.uuid4().hex, self.draw.choice([0, 5, 30])
        body = {"model": name, "prompt": prompt, "max_tokens": tokens, "pause": 0.02}
        async with session.post("/v1/completions", json={**body, "stream": tokens > 0}) as response:
            self.waits.append(time.monotonic() - began)
            text = await response.text()
        events = text.replace("data: ", "").split("\n\n")[:-2] if tokens else [text]
        if response.status != 200 or len(events) != (tokens or 1):
            raise ValueError(f"{response.status} {text[-200:]}")
        for answer in map(json.loads, events):
            if (answer["choices"][0]["text"], answer["prompt"]) != (name, prompt):
                self.misrouted.append((name, answer))
        self.served[name] += 1

    def kill_and_measure(self):
        own = psutil.Process(self.gateway.process.pid)
        while time.monotonic() + self.args.kill_every < self.end:
            time.sleep(self.args.kill_every)
            family = self.gateway.family()
            self.usage.append((own.memory_info().rss / 2**20, own.num_fds(), len(family)))
            rows = self.gateway.status().values()
            awake = [it["name"] for it in rows if it["state"] == "awake" and not it["target"]]
            if awake:
                self.kill(self.draw.choice(awake), family)

    def kill(self, name, family):
        for process in family:
            with suppress(psutil.Error):
                if process.cmdline()[2:4] == [str(SMALL_SERVER), name]:
                    chain = [process, *process.parents()]
                    at = [it.pid for it in chain].index(self.gateway.process.pid)
                    launcher, supervisor, began = chain[at - 1], chain[at - 2], time.monotonic()
                    (launcher if len(self.kills) % 3 == 2 else process).kill()
                    while not gone([supervisor.pid]):
                        time.sleep(0.002)
                    return self.kills.append((name, began, time.monotonic()))

    def is_explained(self, name, began, ended, _):
        return any(
            name == killed and began <= over and at <= ended <= over + NOTICE_SECONDS
            for killed, at, over in self.kills
        )

    def results(self):
        status = self.gateway.status().values()
        lost = [it for it in self.failures if not self.is_explained(*it)]
        return {
            "served": self.served.total(),
            "least served model": min(self.served[name] for name in self.names),
            "wakes": sum(row["wakes"] for row in status),
            "kills": len(self.kills),
            "failed on a killed server": len(self.failures) - len(lost),
            "lost": lost,
            "misrouted": self.misrouted,
            "median wait": statistics.median(self.waits),
            "longest wait": max(self.waits),
            "usage": early_and_late(("gateway MiB", "descriptors", "processes"), self.usage),
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=int, default=30)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--max-awake", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill-every", type=float, default=5, help="seconds")


def run(args: argparse.Namespace) -> Results:
    models = {f"m{at}": small(f"m{at}", mode="require") for at in range(args.models)}
    config = {"max_awake": args.max_awake, "time_slice": 2, "models": models}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        gateway = Gateway(folder, config, node(folder))
        gateway.cli("build", gateway.file).check_returncode()
        with gateway:
            soak = Soak(gateway, list(models), args)
            uvloop.run(soak.run())
            results = soak.results()
            results["tracebacks"] = gateway.log.count("Traceback")
            family = [it.pid for it in gateway.family()]
        eventually(lambda: gone(family))
    usage = results["usage"]
    problems = {
        "a request was lost": results["lost"],
        "a request was misrouted": results["misrouted"],
        "the gateway logged a traceback": results["tracebacks"],
        "a model was never served": not results["least served model"],
        "memory grew": usage["late"]["gateway MiB"] > 1.1 * usage["early"]["gateway MiB"],
    }
    return results | {"failures": [problem for problem, found in problems.items() if found]}
