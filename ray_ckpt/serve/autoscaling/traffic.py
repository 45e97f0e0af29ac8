"""How fast requests arrive and how long they run, from the counts that replicas report."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from ray_ckpt.serve.autoscaling.start_times import reported
from ray_ckpt.serve.starts import REQUESTS

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

LEAST_EVIDENCE = 8  # requests
MEMORY = 256  # requests
LONGEST_TICK_S = 1.0  # a longer one is a stretch without replicas, in which nothing ran


class Traffic:
    def __init__(self) -> None:
        self.admitted = 0.0  # by all replicas, since the last tick
        self.rate = 0.0  # arrivals a second
        self.request_s: float | None = None
        self._counts: dict[object, float] = {}
        self._total = 0.0
        self._arrivals: deque[tuple[float, float]] = deque()  # running totals, by time
        self._busy_s = self._begun = 0.0

    def update(self, ctx: AutoscalingContext, now: float, window_s: float) -> None:
        counts = reported(ctx, REQUESTS)
        self.admitted = sum(max(n - self._counts.get(key, 0), 0) for key, n in counts.items())
        self._counts = counts
        self._total += self.admitted

        arrivals = self._arrivals
        elapsed = now - arrivals[-1][0] if arrivals else 0
        arrivals.append((now, self._total + ctx.total_queued_requests))
        while len(arrivals) > 2 and arrivals[1][0] <= now - window_s:
            arrivals.popleft()
        if now > arrivals[0][0]:
            self.rate = max(arrivals[-1][1] - arrivals[0][1], 0) / (now - arrivals[0][0])

        # Little's law. Requests still running add time but no count, which errs on the long side.
        running = max(ctx.total_num_requests - ctx.total_queued_requests, 0)
        if counts and 0 < elapsed < LONGEST_TICK_S:
            self._busy_s += running * elapsed
        self._begun += self.admitted
        ended = self._begun - running
        self.request_s = self._busy_s / ended if ended >= LEAST_EVIDENCE else None
        if ended > MEMORY:
            self._busy_s /= 2
            self._begun -= ended / 2
