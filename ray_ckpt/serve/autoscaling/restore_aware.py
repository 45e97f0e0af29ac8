"""Follow the traffic, and keep an idle replica for as long as a restart would cost."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ray_ckpt.serve.autoscaling.policy import Policy, Setting
from ray_ckpt.serve.autoscaling.traffic import Traffic

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

MAX_IDLE_S = 3600.0
MAX_WINDOW_S = 10.0  # The longest period over which the rate of arrivals is averaged.


class RestoreAwarePolicy(Policy):
    """The ski-rental rule: remove a replica once its idle time equals the cost of a restart.

    A restart costs the GPU time of the start, and the waiting that it causes at `wait_cost`
    GPU-seconds for each second that a request waits.
    """

    SETTINGS: ClassVar[Mapping[str, Setting]] = {
        "wait_cost": Setting(0.1, 0, 1e6, "the GPU-seconds that a second of waiting is worth")
    }

    def __init__(self, /, **settings: object) -> None:
        super().__init__(**settings)
        self._traffic = Traffic()

    def needed(self, ctx: AutoscalingContext, now: float) -> int:
        self._traffic.update(ctx, now, min(self.start_times.seconds, MAX_WINDOW_S))
        needed = max(self.demand(ctx, now), 1 if self._traffic.admitted else 0)
        if needed > max(ctx.target_num_replicas, 1):
            return min(needed, max(self._cheapest_count(ctx, now), ctx.target_num_replicas, 1))
        return needed

    def idle_s(self, ctx: AutoscalingContext, now: float, below: int) -> float:
        start_s = self.start_times.seconds
        speed = self._throughput(ctx, now)
        # The requests that a restart would delay: those that the other replicas cannot take.
        if speed is None:
            slots = self._slots(ctx, now)
            delayed = min(ctx.total_num_requests - below * slots, slots)
        else:
            delayed = (
                min(self._traffic.rate - below * speed, speed if below else math.inf) * start_s
            )
        # The first of them waits for the whole start, and the others for half.
        waiting = start_s * (max(delayed, 1) + 1) / 2
        return min(start_s + self.settings["wait_cost"] * waiting, MAX_IDLE_S)

    def _cheapest_count(self, ctx: AutoscalingContext, now: float) -> int:
        """Return the number of replicas with the lowest total cost of GPU time and waiting.

        That is enough for the rate of arrivals, plus some for the backlog that remains once they
        are up.
        """
        speed = self._throughput(ctx, now)
        if speed is None:
            return ctx.capacity_adjusted_max_replicas
        rate = self._traffic.rate
        start_s = self.start_times.seconds
        growth = rate - ctx.current_num_replicas * speed
        backlog = max(ctx.total_queued_requests + growth * start_s, 0)
        # Each of n more replicas costs a start and an equal idle time, and together they leave
        # backlog^2 / (2 * n * speed) seconds of waiting. This n minimises the total cost.
        extra = backlog * math.sqrt(self.settings["wait_cost"] / (4 * speed * start_s))
        return math.ceil(rate / speed + extra)

    def _throughput(self, ctx: AutoscalingContext, now: float) -> float | None:
        """The requests a second that one replica can serve, if that is known yet."""
        request_s = self._traffic.request_s
        if request_s is None:
            return None
        if self.is_queueing(ctx, now):  # Requests may have become longer than they used to be.
            request_s = max(request_s, self._traffic.recent_request_s)
        return self._slots(ctx, now) / max(request_s, 1e-3)

    def _slots(self, ctx: AutoscalingContext, now: float) -> float:
        """Return how many requests one replica runs at once."""
        config: Any = ctx.config
        slots: float = config.target_ongoing_requests
        if ctx.current_num_replicas and self.is_queueing(ctx, now):
            # Requests are queueing, so the replicas are full and this is their real capacity. It is
            # below the target if max_ongoing_requests is.
            each = (ctx.total_num_requests - ctx.total_queued_requests) / ctx.current_num_replicas
            return min(slots, max(each, 1))
        return slots
