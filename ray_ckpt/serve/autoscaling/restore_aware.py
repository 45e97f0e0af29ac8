"""Follow the traffic, and keep an idle replica for as long as a restart would cost."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from ray_ckpt.serve.autoscaling.policy import Policy, Setting
from ray_ckpt.serve.autoscaling.start_times import REMEMBERED, reported
from ray_ckpt.serve.starts import REQUESTS

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

LONGEST_IDLE_S = 3600.0


class RestoreAwarePolicy(Policy):
    """The rent-or-buy rule: release a replica once its idle time equals the cost of a restart.

    A restart costs the GPU time of the start, and the waiting that it causes at `wait_cost`
    GPU-seconds for each second that a request waits.
    """

    SETTINGS: ClassVar[Mapping[str, Setting]] = {
        "wait_cost": Setting(1.0, 0, 1e6, "the GPU-seconds that a second of waiting is worth")
    }

    def __init__(self, /, **settings: object) -> None:
        super().__init__(**settings)
        # The backlog that each recent replica found when it came up: the first, and the others.
        self._first: deque[float] = deque(maxlen=REMEMBERED)
        self._others: deque[float] = deque(maxlen=REMEMBERED)
        self._requests: dict[object, float] = {}

    def decide(self, ctx: AutoscalingContext, now: float, arrived: int) -> int:
        running, target = ctx.current_num_replicas, ctx.target_num_replicas
        if arrived == running > 0:
            self._first.append(ctx.total_queued_requests / arrived)
        elif arrived:
            self._others.append(ctx.total_queued_requests / max(target - running + arrived, 1))

        needed = math.ceil(self.load(ctx))
        if self.overflowing(ctx, now):
            needed = max(needed, running + 1)
        requests = reported(ctx, REQUESTS)
        if any(count > self._requests.get(replica, 0) for replica, count in requests.items()):
            needed = max(needed, 1)
        self._requests = requests

        needed = min(needed, ctx.capacity_adjusted_max_replicas)
        return self.keep(needed, now, self._idle_s(self._others, 0), self._idle_s(self._first, 1))

    def _idle_s(self, backlogs: deque[float], least: float) -> float:
        start = self.start_times.seconds
        backlog = max(sum(backlogs) / len(backlogs) if backlogs else 1, least)
        # The request that set off the start waited for all of it, and the others for half.
        waiting = start * (backlog + min(backlog, 1)) / 2
        return min(start + self.settings["wait_cost"] * waiting, LONGEST_IDLE_S)
