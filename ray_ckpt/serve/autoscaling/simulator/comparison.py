"""The policies that `ray-ckpt simulate` compares."""

from collections.abc import Sequence
from typing import Any

import msgspec
from ray.serve.config import AutoscalingConfig

from ray_ckpt.serve.autoscaling.config import headroom_config, restore_aware_config
from ray_ckpt.serve.autoscaling.simulator.deployment import simulate
from ray_ckpt.serve.autoscaling.simulator.model import (
    Outcome,
    Progress,
    Replicas,
    Request,
    Scenario,
    no_progress,
)


def ray_default(scenario: Scenario, **changes: Any) -> AutoscalingConfig:
    settings: dict[str, Any] = {"target_ongoing_requests": scenario.ray_target, **changes}
    return AutoscalingConfig(**_bounds(scenario), **settings)


def restore_aware(scenario: Scenario) -> AutoscalingConfig:
    return restore_aware_config(
        **_bounds(scenario),
        target_ongoing_requests=scenario.replicas.slots,
        wait_cost=scenario.wait_cost,
    )


def headroom(scenario: Scenario) -> AutoscalingConfig:
    return headroom_config(
        **_bounds(scenario, least=1),
        target_ongoing_requests=scenario.replicas.slots,
        queue_risk=scenario.queue_risk,
    )


def cold(scenario: Scenario) -> Replicas:
    return msgspec.structs.replace(scenario.replicas, start_s=scenario.cold_start_s)


def compare(
    requests: Sequence[Request],
    scenario: Scenario,
    until: float = 0,
    coarse: bool = False,
    progress: Progress = no_progress,
) -> dict[tuple[str, str], Outcome]:
    """Simulate each policy with cold starts and with restores. Results are by (policy, start)."""
    ours = {"restore-aware": restore_aware(scenario), "headroom": headroom(scenario)}
    # Our configs were built first, because their errors about bad settings are clearer than Ray's.
    configs = {"ray-default": ray_default(scenario), **ours}
    starts = {"cold": cold(scenario), "restore": scenario.replicas}
    outcomes: dict[tuple[str, str], Outcome] = {}

    def report(share: float) -> None:
        progress("Simulating", (len(outcomes) + share) / (len(configs) * len(starts)))

    for policy, config in configs.items():
        for start, replicas in starts.items():
            outcome = simulate(requests, config, replicas, until, coarse=coarse, progress=report)
            outcomes[policy, start] = outcome
    return outcomes


def _bounds(scenario: Scenario, least: int = 0) -> dict[str, Any]:
    low = max(scenario.min_replicas, least)
    initial = scenario.initial_replicas
    return {
        "min_replicas": low,
        "initial_replicas": max(low, 1) if initial is None else initial or least,
        "max_replicas": scenario.max_replicas,
    }
