"""The requests of a trace, spread over several models by a Zipf law."""

import argparse
import math
import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.shared import Results
from ray_ckpt.serve.autoscaling.simulator.model import Service
from ray_ckpt.serve.autoscaling.simulator.trace import read_trace


class TraceRequest(NamedTuple):
    arrival: float  # seconds after --begin
    model: str
    context_tokens: int
    generated_tokens: int


def add_arguments(parser: argparse.ArgumentParser, seconds: float = math.inf) -> None:
    add = parser.add_argument
    add("trace", help="as for `ray-ckpt simulate`, with the columns of tokens")
    add("--begin", type=float, default=0, help="the second of the trace at which to begin")
    add("--seconds", type=float, default=seconds, help="how much of the trace to replay")
    add("--zipf", type=float, default=1.5, help="the law's exponent")


def read(args: argparse.Namespace, names: Sequence[str]) -> list[TraceRequest]:
    """The first name gets the most requests."""
    # The reader gives only durations, so choose rates at which a duration is a number of tokens.
    contexts, totals = (
        read_trace(args.trace, Service(base_s=0, context_tokens_per_s=1, generated_token_s=rate))
        for rate in (0, 1)
    )
    weights = [rank**-args.zipf for rank in range(1, len(names) + 1)]
    chosen = random.Random(0).choices(names, weights, k=len(totals))
    return [
        TraceRequest(arrival - args.begin, name, round(context), round(total - context))
        for (arrival, context), (_, total), name in zip(contexts, totals, chosen, strict=True)
        if args.begin <= arrival < args.begin + args.seconds
    ]


def percentiles(waits: Sequence[float]) -> Results:
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    seconds = {"median": cuts[49], "p90": cuts[89], "p99": cuts[98], "longest": max(waits)}
    return {name: round(value, 3) for name, value in seconds.items()}
