"""Estimates the next replica's start time from the last few starts."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING

from ray_ckpt.serve.starts import CAPTURED, START_SECONDS

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

# The time for Ray to start a worker and import, which a replica's reported time leaves out.
RAY_START_S = 2.0
UNKNOWN_START_S = 60.0  # Assume a cold start until one start has been timed.
HISTORY = 4


def reported(ctx: AutoscalingContext, name: str) -> dict[object, float]:
    """The latest valid value of a custom metric from each replica that has one."""
    by_replica = (ctx.raw_metrics or {}).get(name, {})
    latest = {replica: series[-1].value for replica, series in by_replica.items() if series}
    return {replica: value for replica, value in latest.items() if 0 <= value < math.inf}


class _Start:
    def __init__(self, replica: object, observed: float | None) -> None:
        self.replica = replica
        # The seconds from our decision until the replica ran, or None if we did not ask for it.
        self.observed = observed
        self.reported: float | None = None
        self.captured = False

    @property
    def seconds(self) -> float | None:
        if self.reported is None:
            return self.observed
        if self.observed is None:
            return self.reported + RAY_START_S
        return max(self.observed, self.reported)


class StartTimes:
    def __init__(self) -> None:
        self.seconds = UNKNOWN_START_S
        self._starts: deque[_Start] = deque(maxlen=HISTORY)
        self._running: set[object] = set()
        self._asked: list[float] = []  # When each replica that is still starting was asked for.
        self._updated = math.inf

    def update(self, ctx: AutoscalingContext, now: float) -> None:
        new = [replica for replica in ctx.running_replicas if replica not in self._running]
        self._running = set(ctx.running_replicas)
        starting = max(ctx.target_num_replicas - ctx.current_num_replicas, 0)
        # Serve scales up from zero without calling the policy, so use its own timestamp.
        decided = ctx.last_scale_up_time
        if decided is not None and decided >= self._updated:
            self._asked += [decided] * (starting + len(new) - len(self._asked))
        for replica in new:
            self._starts.append(_Start(replica, now - self._asked.pop(0) if self._asked else None))
        del self._asked[starting:]
        self._updated = now

        if any(s.reported is None and s.replica in self._running for s in self._starts) or new:
            seconds = reported(ctx, START_SECONDS)
            captured = reported(ctx, CAPTURED)
            for start in self._starts:
                if start.replica in seconds:
                    start.reported = seconds[start.replica]
                    start.captured = bool(captured.get(start.replica))
            self._estimate()

    def _estimate(self) -> None:
        """Take the larger of the last start time and the recent mean.

        The estimate thus rises at once and falls slowly.
        """
        known = [(start.seconds, start.captured) for start in self._starts if start.seconds]
        if known:
            # A capture is slow once, and says nothing about the starts that follow it.
            recent = [seconds for seconds, captured in known[:-1] if not captured] + [known[-1][0]]
            self.seconds = max(recent[-1], sum(recent) / len(recent))
