"""The inputs and results of a simulation."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is


def no_progress(step: str, share: float) -> None:
    pass


class Request(NamedTuple):
    arrival: float  # seconds from the beginning
    duration: float  # seconds that it runs for, once it has a slot


class Service(msgspec.Struct, frozen=True, kw_only=True):
    base_s: float = 0.05
    context_tokens_per_s: float = 20_000
    generated_token_s: float = 0.02

    def duration(self, context_tokens: float, generated_tokens: float) -> float:
        prefill = context_tokens / self.context_tokens_per_s
        return self.base_s + prefill + generated_tokens * self.generated_token_s


class Replicas(msgspec.Struct, frozen=True, kw_only=True):
    slots: int = 8  # max_ongoing_requests
    start_s: float = 2.0  # the constructor: a restore or a cold start
    ray_start_s: float = 2.0
    drain_poll_s: float = 2.0  # graceful_shutdown_wait_loop_s


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    """What a comparison of policies holds fixed."""

    replicas: Replicas = Replicas()  # with restores
    cold_start_s: float = 90.0
    min_replicas: int = 0
    initial_replicas: int | None = None
    max_replicas: int = 8
    ray_target: float = 4.0
    wait_cost: float = 0.1
    queue_risk: float = 0.01


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    gpu_seconds: float  # from each decision to start a replica until it has drained
    starts: int  # not counting the initial replicas
    waits: list[float]  # of each request, in order of arrival
    paid: list[tuple[float, int]]  # the number of replicas paid for, at each change
    min_replicas: int

    def summary(self, share: float = 1, rest_s: float = 0) -> dict[str, float]:
        """With totals for a whole trace, of which `share` was replayed, and `rest_s` was idle."""
        waits = sorted(self.waits)
        return {
            "gpu_seconds": round(self.gpu_seconds / share + self.min_replicas * rest_s, 1),
            "wait_p50_s": round(_percentile(waits, 0.5), 3),
            "wait_p99_s": round(_percentile(waits, 0.99), 3),
            "wait_mean_s": round(sum(waits) / len(waits), 3),
            "queued_share": round(sum(wait > 0 for wait in waits) / len(waits), 5),
            "starts": round(self.starts / share),
        }


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]
