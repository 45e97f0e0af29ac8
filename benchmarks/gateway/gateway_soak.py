"""Many small servers and clients through one gateway, while servers and launchers are killed.

Meanwhile the models file is reloaded with changed models and changed keys, and there are endless
streams and slow clients.

It fails on a misrouted or lost request, a key that gets what it may not, a starved model, growing
memory or a process left behind. A request may fail only if its server was killed, and it was sent
before the server's sandbox ended.
"""

import argparse
import asyncio
import json
import random
import select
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
from tests.support.gateway import SMALL_SERVER, Gateway, bearer, key_entry, small
from tests.support.servers import gone, node
from tests.support.waiting import eventually

STARVED_SECONDS = 120
NOTICE_SECONDS = 5  # from a kill to the failure of its requests

WARM_SECONDS = 300  # in a shorter run, the early readings come before the buffers have filled
MAX_WAIT = 20
STALL_SECONDS = 5
ENDLESS = "endless"  # the model that has the endless streams, and is never killed or changed
CRASHES = {"command": "false", "port": 1}


def models_file(args, folder, generation=0):
    """Each generation has another key for the guest, and another version of the model m1."""
    models = {f"m{at}": small(f"m{at}", mode="require") for at in range(args.models)}
    models["m1"]["stop_timeout"] = 30 + generation
    models[ENDLESS] = small(ENDLESS, mode="require")
    keys = {
        "operator": key_entry("operator", admin=True),
        "everyone": key_entry("everyone"),
        "guest": key_entry(f"guest {generation}", models=[f"m{generation % args.models}"]),
    }
    limits = {"max_wait": MAX_WAIT, "stall_seconds": STALL_SECONDS, "time_slice": 2}
    log = f"{folder}/access.jsonl"
    return {
        "models": models,
        "keys": keys,
        "max_awake": args.max_awake,
        "access_log": log,
        **limits,
    }


class Soak:
    def __init__(self, gateway, args):
        self.gateway = gateway
        self.names = [f"m{at}" for at in range(args.models)]
        self.args = args
        self.draw = random.Random(0)
        self.end = time.monotonic() + args.seconds
        self.served = Counter()
        self.waits = []
        self.misrouted = []
        self.failures = []
        self.kills = []
        self.usage = []
        self.counts = Counter()
        self.violations = []

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(STARVED_SECONDS)
        options = {"connector": connector, "timeout": timeout, "headers": bearer("everyone")}
        async with aiohttp.ClientSession(self.gateway.url, **options) as session:
            await asyncio.gather(
                *(self.client(session) for _ in range(self.args.clients)),
                *(self.endless_stream(session) for _ in range(2)),
                *(self.slow_client(kind) for kind in ("head", "body", "reader") * 3),
                self.operator_and_guest(session),
                asyncio.to_thread(self.kill_and_measure),
            )

    async def endless_stream(self, session):
        """It lasts until the soak ends. If it is cut, the soak fails with that error."""
        body = {"model": ENDLESS, "stream": True, "max_tokens": 10**9, "pause": 0.05}
        timeout = aiohttp.ClientTimeout(sock_read=STARVED_SECONDS)
        async with session.post("/v1/completions", json=body, timeout=timeout) as response:
            while time.monotonic() < self.end:
                event = json.loads((await response.content.readuntil(b"\n\n"))[len("data:") :])
                if event["choices"][0]["text"] != ENDLESS:
                    self.misrouted.append((ENDLESS, event))
                self.counts["events of endless streams"] += 1

    async def slow_client(self, kind):
        """Stalls in its head, in its body, or instead of reading, until the gateway hangs up."""
        body = json.dumps(
            {"model": ENDLESS, "stream": True, "max_tokens": 10**9, "prompt": "a" * 10**5}
        )
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer everyone\r\n"
        whole = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
        text = {"head": head, "body": whole[:-1], "reader": whole}[kind]
        while time.monotonic() < self.end:
            with self.gateway.connect(text.encode()) as sock:
                hangup = select.poll()
                hangup.register(sock, select.POLLRDHUP)
                for _ in range(STARVED_SECONDS):
                    await asyncio.sleep(1)
                    if hangup.poll(0):
                        break
                    if kind == "reader":  # it learns of the end only when it sends something
                        with suppress(OSError):
                            sock.send(b"\r\n")
                else:
                    self.violations.append(f"a client that stalled as a slow {kind} was kept")
            self.counts["slow clients dropped"] += 1

    async def operator_and_guest(self, session):
        """Reloads the file, and then tries what the old and the new key of the guest can reach."""
        generation = 0
        while time.monotonic() + self.args.reload_every < self.end:
            await asyncio.sleep(self.args.reload_every)
            generation += 1
            file = models_file(self.args, self.gateway.file.parent, generation)
            if is_broken := generation % 3 == 0:
                file["models"]["m1"] = CRASHES
            self.gateway.write(file)
            async with session.post("/admin/reload", headers=bearer("operator")) as response:
                self.counts[f"reloads that got {response.status}"] += 1
                if is_broken and response.status != 409:
                    self.violations.append("a model that crashes replaced one that worked")
            own, other = (f"m{(generation + step) % self.args.models}" for step in (0, 1))
            for key, route, expected in [
                (generation - 1, f"GET /models/{own}/health", {401}),
                (generation, f"GET /models/{own}/health", {200, 502}),
                (generation, f"GET /models/{other}/state", {403}),
                (generation, f"POST /v1/completions?model={other}", {403}),
                (generation, f"POST /models/{own}/update_weights_from_disk", {403}),
                (generation, f"POST /admin/unload/{own}", {403}),
                (generation, f"GET /admin/logs/{own}", {403}),
            ]:
                async with session.request(*route.split(), headers=bearer(f"guest {key}")) as reply:
                    self.counts["tries of the guest's keys"] += 1
                    if reply.status not in expected:
                        self.violations.append(f"guest {key} got {reply.status} for {route}")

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
            said = (answer["choices"][0]["text"], answer["model"], answer["prompt"])
            if said != (name, name, prompt):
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
            # The two versions of m1 could not be told apart here.
            if awake := [name for name in awake if name in self.names and name != "m1"]:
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
            "violations": self.violations,
            **self.counts,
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
    parser.add_argument("--reload-every", type=float, default=10, help="seconds")


def run(args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        gateway = Gateway(folder, models_file(args, folder), node(folder))
        gateway.admin_key = "operator"
        gateway.cli("build", gateway.file).check_returncode()
        with gateway:
            soak = Soak(gateway, args)
            uvloop.run(soak.run())
            results = soak.results()
            results["tracebacks"] = gateway.log.count("Traceback")
            family = [it.pid for it in gateway.family()]
        eventually(lambda: gone(family))
    usage = results["usage"]
    has_grown = usage["late"]["gateway MiB"] > 1.1 * usage["early"]["gateway MiB"]
    problems = {
        "a request was lost": results["lost"],
        "a request was misrouted": results["misrouted"],
        "a key, a limit or a reload was not enforced": results["violations"],
        "the gateway logged a traceback": results["tracebacks"],
        "a model was never served": not results["least served model"],
        "memory grew": has_grown and args.seconds >= WARM_SECONDS,
    }
    return results | {"failures": [problem for problem, found in problems.items() if found]}
