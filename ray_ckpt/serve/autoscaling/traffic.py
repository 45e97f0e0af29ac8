"""Estimates how fast requests arrive and how long they run, from the replicas' request counts."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from ray_ckpt.serve.autoscaling.start_times import reported
from ray_ckpt.serve.starts import REQUESTS

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

MIN_SAMPLES = 8  # So many requests must finish before their duration is estimated.
MAX_SAMPLES = 256  # Beyond this many requests, the weight of past ones is halved.
MAX_TICK_S = 1.0  # A longer gap between two calls of the policy means that there were no replicas.


class Traffic:
    """By Little's law, the mean duration is the time spent in requests over the number ended."""

    def __init__(self) -> None:
        self.admitted = 0.0  # The requests that all replicas have begun since the last update.
        self.rate = 0.0  # Arrivals a second.
        self.request_s: float | None = None  # The mean duration of the last few hundred requests.
        self.recent_request_s = 0.0  # The mean duration of the requests within the window.
        self._counts: dict[object, float] = {}
        self._begun = self._busy_s = 0.0
        self._dropped = self._dropped_s = 0.0
        # The time, and the running totals of arrivals, ended requests and busy seconds.
        self._totals: deque[tuple[float, float, float, float]] = deque()

    def update(self, ctx: AutoscalingContext, now: float, window_s: float) -> None:
        self._count(ctx)
        totals = self._totals
        running = max(ctx.total_num_requests - ctx.total_queued_requests, 0)
        if self._counts and totals and 0 < now - totals[-1][0] < MAX_TICK_S:
            self._busy_s += running * (now - totals[-1][0])
        ended = self._begun - running
        totals.append((now, self._begun + ctx.total_queued_requests, ended, self._busy_s))
        while len(totals) > 2 and totals[1][0] <= now - window_s:
            totals.popleft()

        seconds, arrived, just_ended, busy_s = (
            new - old for old, new in zip(totals[0], totals[-1], strict=True)
        )
        if seconds > 0:
            self.rate = max(arrived, 0) / seconds
            self.recent_request_s = busy_s / max(just_ended, 1)

        samples, samples_s = ended - self._dropped, self._busy_s - self._dropped_s
        self.request_s = samples_s / samples if samples >= MIN_SAMPLES else None
        if samples > MAX_SAMPLES:
            self._dropped += samples / 2
            self._dropped_s += samples_s / 2

    def _count(self, ctx: AutoscalingContext) -> None:
        # After a config change or a controller restart, replicas' counters do not start at 0.
        from_zero = bool(self._totals) and ctx.last_scale_up_time is not None
        running = set(ctx.running_replicas)
        before: dict[object, float] = {key: n for key, n in self._counts.items() if key in running}
        latest = reported(ctx, REQUESTS)
        self.admitted = sum(
            max(count - before.get(key, 0 if from_zero else count), 0)
            for key, count in latest.items()
        )
        self._counts = before | latest
        self._begun += self.admitted
