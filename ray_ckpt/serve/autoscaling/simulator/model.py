"""The inputs and results of a simulation."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

# Takes the name of the current step, and the share of it that is done.
Progress = Callable[[str, float], None]


def no_progress(step: str, share: float) -> None:
    pass


class Request(NamedTuple):
    arrival: float  # Seconds from the beginning of the trace.
    duration: float  # Seconds that it runs for, once a replica has taken it.


class Service(msgspec.Struct, frozen=True, kw_only=True):
    """How long a replica takes for a request."""

    base_s: float = 0.05
    context_tokens_per_s: float = 20_000
    generated_token_s: float = 0.02

    def duration(self, context_tokens: float, generated_tokens: float) -> float:
        prefill = context_tokens / self.context_tokens_per_s
        return self.base_s + prefill + generated_tokens * self.generated_token_s


class Replicas(msgspec.Struct, frozen=True, kw_only=True):
    """How many requests a replica runs at once, and how long it takes to start and to stop."""

    slots: int = 8  # Serve's max_ongoing_requests.
    start_s: float = 2.0  # The time in the constructor, for a restore or a cold start.
    ray_start_s: float = 2.0
    drain_poll_s: float = 2.0  # Serve's graceful_shutdown_wait_loop_s.


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that all runs of one comparison have in common."""

    replicas: Replicas = Replicas()  # Its `start_s` is the time of a restore.
    cold_start_s: float = 90.0
    min_replicas: int = 0
    initial_replicas: int | None = None
    max_replicas: int = 8
    ray_target: float = 4.0
    wait_cost: float = 0.1
    queue_risk: float = 0.01


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    gpu_seconds: float  # Counted from each decision to start a replica until it has drained.
    starts: int  # The initial replicas are not counted.
    waits: list[float]  # How long each request waited, in order of arrival.
    # The time of each change, and the number of replicas paid for from then on.
    paid: list[tuple[float, int]]
    min_replicas: int

    def summary(self, share: float = 1, rest_s: float = 0) -> dict[str, float]:
        """Return the main figures, with the totals scaled up to a whole trace.

        `share` and `rest_s` are those of the replayed sampling.Sample.
        """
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
