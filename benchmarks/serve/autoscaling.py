"""Simulated cost and waiting of the autoscaling policies, against Ray's default at any delays.

Without a trace it replays synthetic traffic. The figures do not depend on the machine.
"""

import argparse
import itertools
import warnings
from typing import Any

import msgspec

from benchmarks.shared import Results
from ray_ckpt.errors import CheckpointError
from ray_ckpt.serve.autoscaling.simulator import comparison, synthetic
from ray_ckpt.serve.autoscaling.simulator.deployment import simulate
from ray_ckpt.serve.autoscaling.simulator.model import Request, Scenario, Service
from ray_ckpt.serve.autoscaling.simulator.trace import read_trace

Row = dict[str, Any]
SCENARIO = Scenario()
SYNTHETIC_S = 3600
WAIT_COSTS = (0, 0.1, 0.3, 1, 3, 10)
UP_DELAYS = (0, 2, 10, 30)
DOWN_DELAYS = (0, 2, 5, 10, 30, 60, 120, 600)
METRICS = ((10, 30), (1, 5), (0.25, 0.5))  # interval and look-back: Ray's own, to ours
TARGETS = (4, 8)


def compare(requests: list[Request]) -> list[Row]:
    outcomes = comparison.compare(requests, SCENARIO)
    return [
        {"policy": policy, "start": start, **outcome.summary()}
        for (policy, start), outcome in outcomes.items()
    ]


def grid(requests: list[Request]) -> list[Row]:
    """Ray's default policy, given the same restores."""
    rows = []
    for up, down, (interval, look_back), target in itertools.product(
        UP_DELAYS, DOWN_DELAYS, METRICS, TARGETS
    ):
        settings = {
            "upscale_delay_s": up,
            "downscale_delay_s": down,
            "metrics_interval_s": interval,
            "look_back_period_s": look_back,
            "target_ongoing_requests": target,
        }
        config = comparison.ray_default(SCENARIO, **settings)
        rows.append({**settings, **simulate(requests, config, SCENARIO.replicas).summary()})
    return rows


def wait_costs(requests: list[Request], rivals: list[Row]) -> list[Row]:
    rows = []
    for wait_cost in WAIT_COSTS:
        config = comparison.restore_aware(msgspec.structs.replace(SCENARIO, wait_cost=wait_cost))
        ours = simulate(requests, config, SCENARIO.replicas).summary()
        beaten = sum(beats(rival, ours) for rival in rivals)
        rows.append({"wait_cost": wait_cost, **ours, "grid_points_better_on_both": beaten})
    return rows


def fixed(requests: list[Request], count: int) -> Row:
    bounds = msgspec.structs.replace(SCENARIO, min_replicas=count, max_replicas=count)
    outcome = simulate(requests, comparison.ray_default(bounds), SCENARIO.replicas)
    return {"replicas": count, **outcome.summary()}


def beats(one: Row, other: Row) -> bool:
    return all(one[key] < other[key] for key in ("gpu_seconds", "wait_p99_s"))


def study(requests: list[Request]) -> dict[str, list[Row]]:
    rivals = grid(requests)
    best = [row for row in rivals if not any(beats(rival, row) for rival in rivals)]
    return {
        "policies": compare(requests),
        "restore-aware by wait_cost": wait_costs(requests, rivals),
        f"best of {len(rivals)} grid points": sorted(best, key=lambda row: row["gpu_seconds"]),
        "no autoscaling": [fixed(requests, count) for count in range(1, 6)],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", nargs="?", help="a CSV file, as for `ray-ckpt simulate`")


def run(args: argparse.Namespace) -> Results:
    warnings.filterwarnings("ignore", "The `metrics_interval_s`")
    if not args.trace:
        return {name: compare(synthetic.generate(name, SYNTHETIC_S)) for name in synthetic.SHAPES}
    try:
        return study(read_trace(args.trace, Service()))
    except CheckpointError as error:
        raise SystemExit(str(error)) from None
