"""The base class of the policies. It checks settings, and never raises in Serve's controller."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ray_ckpt.serve.autoscaling.start_times import StartTimes

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

LOGGER = "ray.serve"  # Only this logger reaches the controller's log.
MIN_START_WAIT_S = 120.0  # The least time to wait for a starting replica that is no longer needed.
# Serve's controller goes on using the last report of a handle that is late, for up to this long.
MAX_REPORT_AGE_S = 10.0


class Setting:
    """A number that the user may set.

    It is checked without msgspec, which Serve's controller may lack.
    """

    def __init__(self, default: float, low: float, high: float, meaning: str) -> None:
        self.default = default
        self.low = low
        self.high = high
        self.meaning = meaning

    def allows(self, value: object) -> bool:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        return self.low <= value <= self.high


class Policy:
    """Serve calls this about ten times a second, to ask how many replicas there should be.

    A subclass says how many replicas are `needed` now, and for how long to keep an idle one. Each
    replica has a lease, which is the time until which it stays. The lease is extended while the
    replica is needed.
    """

    SETTINGS: ClassVar[Mapping[str, Setting]] = {}

    def __init__(self, /, **settings: object) -> None:
        # An exception here would stall the controller's loop for every application.
        for problem in self.problems(settings):
            logging.getLogger(LOGGER).error("%s The policy ignores it.", problem)
        self.settings: dict[str, float] = {}
        for name, setting in self.SETTINGS.items():
            value: Any = settings.get(name)
            self.settings[name] = value if setting.allows(value) else setting.default
        self.start_times = StartTimes()
        self._logged: set[str] = set()
        self._leases: list[float] = []  # The leases of the first replica, the second, and so on.
        self._running: set[object] = set()
        self._changed_at = -math.inf  # When the set of running replicas last changed.
        self._has_old_queue = False  # Whether requests have been queued ever since that change.
        self._shortage_at = -math.inf  # When there were last too few replicas.

    @classmethod
    def problems(cls, settings: Mapping[str, object]) -> list[str]:
        """Return a message for each setting that is unknown or out of range."""
        found = []
        for name, value in settings.items():
            setting = cls.SETTINGS.get(name)
            if setting is None:
                known = ", ".join(cls.SETTINGS)
                found.append(f"{cls.__name__} has no setting {name!r}. Use: {known}.")
            elif not setting.allows(value):
                found.append(
                    f"{name} is {value!r}. Give a number from {setting.low:g} to "
                    f"{setting.high:g}: {setting.meaning}."
                )
        return found

    def __call__(self, ctx: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        try:
            return self._tick(ctx), {}
        except Exception as error:
            if self._not_yet_logged(type(error).__name__):
                logging.getLogger(LOGGER).exception(
                    "%s failed. It adds replicas as needed, and removes none.", type(self).__name__
                )
        try:
            return max(ctx.target_num_replicas, math.ceil(self.load(ctx))), {}
        except Exception:
            return ctx.target_num_replicas, {}

    def _tick(self, ctx: AutoscalingContext) -> int:
        now = time.time() if ctx.current_time is None else ctx.current_time
        if not math.isfinite(ctx.total_num_requests + ctx.total_queued_requests):
            # Such a value would spoil the running averages for good.
            raise ValueError("Serve's request counts are not finite.")
        config: Any = ctx.config
        if config.upscale_delay_s > 0 and self._not_yet_logged("delay"):
            logging.getLogger(LOGGER).warning(
                "Serve delays each scale-up of %s for %g s. Set upscale_delay_s to 0.",
                ctx.deployment_name,
                config.upscale_delay_s,
            )
        still_running = len(self._running.intersection(ctx.running_replicas))
        self._observe(ctx, now)

        needed = min(self.needed(ctx, now), ctx.capacity_adjusted_max_replicas)
        return self._renew(ctx, now, needed, still_running)

    def _renew(self, ctx: AutoscalingContext, now: float, needed: int, still_running: int) -> int:
        """Extend the leases of needed or new replicas, and return how many replicas to keep."""
        running = ctx.current_num_replicas
        leases = self._leases
        count = max(needed, ctx.target_num_replicas)
        known = len(leases)
        if needed > running or not running or count > known:
            self._shortage_at = now
        # A new replica's idle time counts from when it is up, so its lease is extended while it
        # starts. That wait is limited: Serve removes starting replicas first, so one that can never
        # be scheduled would block scaling down for ever.
        waiting = now - self._shortage_at < max(2 * self.start_times.seconds, MIN_START_WAIT_S)
        new = range(min(known, still_running), count if waiting else running)
        leases[:] = leases[:count] + [now] * (count - known)
        for index in range(count):
            if index < needed or index in new:
                leases[index] = max(leases[index], now + self.idle_s(ctx, now, index))
        while count > needed and leases[count - 1] <= now:
            count -= 1
        return count

    def _observe(self, ctx: AutoscalingContext, now: float) -> None:
        """Update the estimated start time, and note which replicas are running."""
        before = self.start_times.seconds
        self.start_times.update(ctx, now)
        # Leases are proportional to the start time. So the first quick restore shortens the leases
        # that were given after a slow cold start.
        scale = self.start_times.seconds / before
        if scale < 0.5:
            self._leases.clear()  # `_renew` computes them again.
        elif scale != 1:
            self._leases = [now + max(lease - now, 0) * scale for lease in self._leases]
        if self._running != set(ctx.running_replicas):
            self._running = set(ctx.running_replicas)
            self._changed_at = now
            self._has_old_queue = True
        if ctx.total_queued_requests < 1:
            self._has_old_queue = False

    def needed(self, ctx: AutoscalingContext, now: float) -> int:
        """Return how many replicas the traffic needs now."""
        raise NotImplementedError

    def idle_s(self, ctx: AutoscalingContext, now: float, below: int) -> float:
        """Return how many seconds to keep a replica that becomes idle now.

        `below` is the number of replicas that would remain without it.
        """
        raise NotImplementedError

    def demand(self, ctx: AutoscalingContext, now: float) -> int:
        """The number of replicas needed to run all current requests at once."""
        needed = math.ceil(self.load(ctx))
        # A queue despite a low load means that the replicas take fewer requests than the target.
        # But a queue from before a start may only mean that its handle is slow to find the new
        # replica, or to report that it has.
        may_be_stale = self._has_old_queue and now - self._changed_at <= MAX_REPORT_AGE_S
        if self.is_queueing(ctx, now) and not may_be_stale:
            return max(needed, ctx.current_num_replicas + 1)
        return needed

    def load(self, ctx: AutoscalingContext) -> float:
        """Running and queued requests, divided by one replica's target."""
        config: Any = ctx.config
        # Round, so that floating-point error in an average does not add a replica.
        return round(float(ctx.total_num_requests / config.target_ongoing_requests), 6)

    def is_queueing(self, ctx: AutoscalingContext, now: float) -> bool:
        """Whether requests wait because the replicas are full.

        Serve counts a request as queued until its handle has sent it to a replica, which on a busy
        host can take seconds. So a queue counts only while most replicas have a request to run.
        """
        queued = ctx.total_queued_requests
        are_working = ctx.total_num_requests - queued > ctx.current_num_replicas / 2
        return bool(now - self._changed_at > self.lag(ctx) and queued >= 1 and are_working)

    def lag(self, ctx: AutoscalingContext) -> float:
        """The age of the oldest sample in Serve's request counts, if all reports are on time."""
        config: Any = ctx.config
        return float(config.look_back_period_s + config.metrics_interval_s)

    def _not_yet_logged(self, topic: str) -> bool:
        first = topic not in self._logged
        self._logged.add(topic)
        return first
