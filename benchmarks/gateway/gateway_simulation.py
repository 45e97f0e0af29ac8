"""Replays a trace over several 8B models in simulated time, with the gateway's real policy.

It compares resident models with whole swaps, in which a model finishes its requests and then gives
up its weights and its KV cache. For each, it adds GPUs until 99% of the requests wait under a
second for their model. That wait includes the time for which a request is paused.

The time to the first token also includes the prompts, which a model works through one at a time, in
the order of their arrival. It generates tokens for all other requests meanwhile, at a fixed rate.
No prompt reuses a cached prefix, and every model has started before the trace begins.
"""

import argparse
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.gateway import trace_requests
from benchmarks.gateway.trace_requests import TraceRequest
from benchmarks.shared import Results
from ray_ckpt.pool import policy
from ray_ckpt.pool.moves import Move
from ray_ckpt.pool.state import Limits, Model, Node

GIB = 1 << 30
_PLAN_SECONDS = 0.05  # between two plans while requests wait or run


class Hardware(NamedTuple):
    """An 8B model on an H200, as `gateway_turns` and `sleep_wake` have measured it."""

    capacity: int = 140 * GIB
    share: float = 0.94  # of the GPU, which a server may use for its cache and all else
    weights: int = 17 * GIB  # with the buffers that a sleep treats like them
    context: int = GIB
    token_bytes: int = 128 << 10
    prompt_tokens_per_s: float = 38_000
    token_s: float = 0.007
    pause_s: float = 0.025
    wake_s: float = 0.01
    scan_s: float = 0.08  # for each sleep that moves memory
    weights_per_s: float = 17 * GIB / 0.27  # from RAM, where they are compressed
    cache_per_s: float = 16 * GIB / 0.39  # in either direction
    whole_sleep_s: float = 0.22
    whole_wake_s: float = 0.33
    context_s: float = 0.6  # to give up a CUDA context, or to take it back
    restore_s: float = 1.1


class _Server:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.weights = 0  # the bytes that are on the GPU
        self.cache = 0  # the bytes of its conversations, wherever they are
        self.cache_is_on_gpu = False
        self.waiting: list[TraceRequest] = []
        # Heaps of requests, by the `worked` at which each gives its first token, and its last.
        self.prompting: list[tuple[float, TraceRequest]] = []
        self.running: list[tuple[float, float, TraceRequest]] = []  # also with the seconds it takes
        self.prompts_end = 0.0  # the `worked` at which it has worked through all prompts so far
        self.worked = 0.0  # the seconds for which it has been at work
        self.done_at = math.inf  # when its move ends
        self.move: Move | None = None

    @property
    def is_at_work(self) -> bool:
        return self.model.state == "awake" and not self.model.target


class Simulation:
    """`check` is called before each plan."""

    def __init__(self, names: Sequence[str], gpus: int, limits: Limits, hardware: Hardware) -> None:
        self.limits = limits
        self.hardware = hardware
        self.gpus = [str(at) for at in range(gpus)]
        self.now = 0.0
        self.waits: list[float] = []
        self.first_tokens: list[float] = []
        self.wakes = 0
        self.check: Callable[[], None] = lambda: None
        size = int(hardware.share * hardware.capacity)
        self.servers = {}
        for name, gpu in zip(names, itertools.cycle(self.gpus)):
            model = Model(name=name, state="standby", gpus=(gpu,), size=size, has_snapshot=True)
            model.context = hardware.context
            model.can_be_resident = model.can_pause_generation = limits.keep_resident
            self.servers[name] = server = _Server(model)
            self._report(server)

    def free(self) -> dict[str, int]:
        free = dict.fromkeys(self.gpus, self.hardware.capacity)
        for server in self.servers.values():
            for gpu in server.model.gpus:
                free[gpu] -= server.model.allocated
        return free

    def run(self, requests: Sequence[TraceRequest]) -> None:
        coming = sorted(requests, reverse=True)
        servers = self.servers.values()
        while coming or any(it.waiting or it.running for it in servers):
            times = [coming[-1].arrival if coming else math.inf, *(it.done_at for it in servers)]
            for it in servers:
                if it.waiting or it.running:
                    times.append(self.now + _PLAN_SECONDS)
                for heap in (it.prompting, it.running) if it.is_at_work else ():
                    times += [self.now + due - it.worked for due, *_ in heap[:1]]
            self._advance(min(times))
            while coming and coming[-1].arrival <= self.now:
                self.servers[coming[-1].model].waiting.append(coming.pop())
            self._follow_plan()

    def _advance(self, now: float) -> None:
        for server in self.servers.values():
            server.worked += (now - self.now) * server.is_at_work
            while server.prompting and server.prompting[0][0] <= server.worked + 1e-9:
                self.first_tokens.append(now - heapq.heappop(server.prompting)[1].arrival)
            while server.running and server.running[0][0] <= server.worked + 1e-9:
                _, seconds, request = heapq.heappop(server.running)
                self.waits.append(max(now - request.arrival - seconds, 0))
                server.model.last_used = now
        self.now = now
        for server in self.servers.values():
            if server.move and server.done_at <= now:
                self._finish(server, server.move)

    def _follow_plan(self) -> None:
        for server in self.servers.values():
            self._admit(server)
        self.check()
        node = Node(self.free(), dict.fromkeys(self.gpus, self.hardware.capacity), 1 << 50)
        plan = policy.plan([it.model for it in self.servers.values()], node, self.limits, self.now)
        for move in plan.moves:
            server = self.servers[move.name]
            server.done_at = self.now + self._seconds_for(server, move)
            server.move = move
            server.model.target = move.to
            server.model.gpus = move.gpus
        for name, server in self.servers.items():
            since = server.model.draining_since or self.now
            server.model.draining_since = since if name in plan.draining else None

    def _admit(self, server: _Server) -> None:
        model = server.model
        if server.is_at_work and model.draining_since is None:
            hardware = self.hardware
            most = (model.size or 0) - model.context - hardware.weights
            for request in server.waiting:
                server.prompts_end = max(server.prompts_end, server.worked)
                server.prompts_end += request.context_tokens / hardware.prompt_tokens_per_s
                end = server.prompts_end + request.generated_tokens * hardware.token_s
                heapq.heappush(server.prompting, (server.prompts_end, request))
                heapq.heappush(server.running, (end, end - server.worked, request))
                tokens = request.context_tokens + request.generated_tokens
                server.cache = min(server.cache + tokens * hardware.token_bytes, most)
            server.waiting = []
        self._report(server)

    def _kept(self, server: _Server, move: Move) -> tuple[int, int]:
        """The weights and the cache that stay on the GPU after a move to sleep."""
        cache = min(server.cache, self.limits.conversation_ram) * server.cache_is_on_gpu
        if move.to != "resident" or move.keeps < cache:
            return 0, 0
        return min(server.weights, move.keeps - cache), cache

    def _seconds_for(self, server: _Server, move: Move) -> float:
        hardware = self.hardware
        state = server.model.state
        if move.to == "stopped" or state == "stopped":
            return hardware.restore_s if state == "stopped" else hardware.whole_sleep_s
        seconds = hardware.context_s * ("asleep" in (state, move.to))
        if not self.limits.keep_resident and "awake" in (state, move.to):
            return seconds + (hardware.whole_sleep_s if state == "awake" else hardware.whole_wake_s)
        if move.to == "awake":
            seconds += (hardware.weights - server.weights) / hardware.weights_per_s
            cache = server.cache * (not server.cache_is_on_gpu)
            return seconds + hardware.wake_s + cache / hardware.cache_per_s
        weights, cache = self._kept(server, move)
        moved = min(server.cache, self.limits.conversation_ram) * server.cache_is_on_gpu - cache
        seconds += hardware.pause_s * (state == "awake")
        seconds += hardware.scan_s * bool(moved or weights < server.weights)
        return seconds + moved / hardware.cache_per_s

    def _finish(self, server: _Server, move: Move) -> None:
        model = server.model
        is_lazy = self.limits.keep_resident
        if move.to == "awake":
            server.weights = self.hardware.weights
            server.cache_is_on_gpu = True
            model.awake_since = model.last_used = self.now
            model.draining_since = None
            self.wakes += 1
        else:
            server.weights, cache = self._kept(server, move)
            server.cache_is_on_gpu = bool(server.weights or cache)
            server.cache = min(server.cache, self.limits.conversation_ram) * is_lazy
        is_empty = move.to == "resident" and not server.cache_is_on_gpu
        model.state = "standby" if is_empty else move.to
        if move.to == "stopped":
            model.gpus = ()
            server.cache = 0
        model.target = server.move = None
        server.done_at = math.inf
        self._report(server)

    def _report(self, server: _Server) -> None:
        """Tell the policy what the scheduler would."""
        model = server.model
        cache = server.cache * server.cache_is_on_gpu
        model.resident = server.weights + cache if model.state == "resident" else 0
        model.resident_cache = cache if model.state == "resident" else 0
        unbacked = (model.size or 0) - model.context - self.hardware.weights - server.cache
        model.unbacked = unbacked * (self.limits.keep_resident and model.state != "stopped")
        model.running = len(server.running)
        is_waiting = server.waiting or (server.running and model.state != "awake")
        model.waiting_since = (model.waiting_since or self.now) if is_waiting else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trace_requests.add_arguments(parser)
    parser.add_argument("--models", type=int, default=8)
    parser.add_argument("--time-slice", type=float, default=Limits().time_slice)
    parser.add_argument("--conversation-gib", type=float, default=Limits().conversation_ram / GIB)
    parser.add_argument("--most-gpus", type=int, default=8)


def run(args: argparse.Namespace) -> Results:
    names = [f"model-{rank}" for rank in range(1, args.models + 1)]
    requests = [it._replace(arrival=it.arrival + 1) for it in trace_requests.read(args, names)]
    results: Results = {"requests": len(requests)}
    for label, keep_resident in (("resident", True), ("whole swaps", False)):
        limits = Limits(
            keep_resident=keep_resident,
            time_slice=args.time_slice,
            conversation_ram=int(args.conversation_gib * GIB),
        )
        results[label] = {}
        for gpus in range(1, args.most_gpus + 1):
            simulation = Simulation(names, gpus, limits, Hardware())
            simulation.run(requests)
            found = trace_requests.percentiles(simulation.waits)
            results[label][f"{gpus} GPUs"] = {
                "wait": found,
                "to the first token": trace_requests.percentiles(simulation.first_tokens),
                "wakes": simulation.wakes,
            }
            if found["p99"] < 1:
                break
    return results
