"""Runs Serve's own decision code on a simulated clock.

All of the simulator's uses of Ray's private APIs are in this file.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray.serve import autoscaling_policy
from ray.serve._private.common import DeploymentID, TimeStampedValue
from ray.serve.config import AutoscalingConfig, AutoscalingContext

TICK_S = 0.1


class Controller:
    """Calls a policy inside Serve's wrapper, which adds delays and a rule for zero replicas."""

    def __init__(self, config: AutoscalingConfig) -> None:
        policy: Any = config.policy.get_policy()
        if inspect.isclass(policy):
            policy = policy(**config.policy.policy_kwargs)
        self._policy = autoscaling_policy._apply_autoscaling_config(policy)
        self._config = config
        self._now = 0.0
        initial = config.initial_replicas
        self.target: int = config.min_replicas if initial is None else initial
        # The fields of AutoscalingContext differ between Ray's releases, so start with None for
        # each.
        self._fields: dict[str, Any] = {
            **dict.fromkeys(inspect.signature(AutoscalingContext).parameters),
            "deployment_id": DeploymentID("simulated"),
            "deployment_name": "simulated",
            "capacity_adjusted_min_replicas": config.min_replicas,
            "capacity_adjusted_max_replicas": config.max_replicas,
            "config": config,
            "policy_state": {},
        }

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Replace the wall clock, which Serve's delays read instead of the context's time."""
        with mock.patch.object(autoscaling_policy, "time", SimpleNamespace(time=lambda: self._now)):
            yield

    def decide(
        self, now: float, stats: dict[int, dict[str, float]], total: float, queued: float
    ) -> int:
        """Return the new target number of replicas. `stats` has each running replica's metrics."""

        def raw_metrics() -> dict[str, dict[int, list[TimeStampedValue]]]:
            metrics: dict[str, dict[int, list[TimeStampedValue]]] = {}
            for replica, values in stats.items():
                for name, value in values.items():
                    metrics.setdefault(name, {})[replica] = [TimeStampedValue(now, value)]
            return metrics

        self._now = now
        fields = self._fields
        fields.update(
            current_time=now,
            current_num_replicas=len(stats),
            target_num_replicas=self.target,
            running_replicas=list(stats),
            total_num_requests=total,
            total_queued_requests=queued,
            raw_metrics=raw_metrics,
        )
        wanted, fields["policy_state"] = self._policy(AutoscalingContext(**fields))
        wanted = min(max(math.ceil(wanted), self._config.min_replicas), self._config.max_replicas)
        if wanted != self.target:
            fields["last_scale_up_time" if wanted > self.target else "last_scale_down_time"] = now
        self.target = wanted
        return wanted
