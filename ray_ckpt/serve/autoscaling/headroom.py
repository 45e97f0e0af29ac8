"""Keep enough spare capacity to last until the next replica is up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, ClassVar

from ray_ckpt.serve.autoscaling.policy import Policy, Setting

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

MIN_WINDOW_S = 10.0  # In a shorter window, noise looks like growth.


class Trend:
    """Level, growth and variance of a signal, by double exponential smoothing."""

    def __init__(self) -> None:
        self.level = self.growth = self.variance = 0.0
        self._smoothed = self._smoothed_twice = 0.0
        self._updated: float | None = None

    def add(self, value: float, now: float, window_s: float) -> None:
        if self._updated is None:
            self._smoothed = self._smoothed_twice = self.level = value
        else:
            weight = -math.expm1(-max(now - self._updated, 0) / window_s)
            self.variance += weight * ((value - self.level) ** 2 - self.variance)
            self._smoothed += weight * (value - self._smoothed)
            self._smoothed_twice += weight * (self._smoothed - self._smoothed_twice)
            self.level = max(2 * self._smoothed - self._smoothed_twice, 0)
            self.growth = (self._smoothed - self._smoothed_twice) / window_s
        self._updated = now


class HeadroomPolicy(Policy):
    """Scale for the load forecast one start time ahead, plus a margin for random peaks."""

    SETTINGS: ClassVar[Mapping[str, Setting]] = {
        "queue_risk": Setting(0.01, 1e-6, 0.5, "the share of requests that may have to queue")
    }

    def __init__(self, /, **settings: object) -> None:
        super().__init__(**settings)
        # Use half the risk, because a queue lasts longer than the peak that caused it.
        self._deviations = NormalDist().inv_cdf(1 - self.settings["queue_risk"] / 2)
        self._trend = Trend()

    def needed(self, ctx: AutoscalingContext, now: float) -> int:
        config: Any = ctx.config
        lead_s = self.start_times.seconds + self.lag(ctx)
        trend = self._trend
        trend.add(ctx.total_num_requests, now, self._window_s())

        forecast = trend.level + max(trend.growth, 0) * lead_s
        # This is square-root staffing: add a margin of some standard deviations to the forecast.
        # Independent arrivals have a variance equal to their mean, and bursts have more. The last
        # term allows for the long upper tail of small counts.
        spread = math.sqrt(max(forecast, trend.variance))
        slots = forecast + self._deviations * spread + self._deviations**2 / 6
        return max(math.ceil(slots / config.target_ongoing_requests), self.demand(ctx, now))

    def idle_s(self, ctx: AutoscalingContext, now: float, below: int) -> float:
        # The forecast fluctuates within one smoothing window; a shorter time would follow noise.
        return 3 * self._window_s()

    def _window_s(self) -> float:
        return max(self.start_times.seconds, MIN_WINDOW_S)
