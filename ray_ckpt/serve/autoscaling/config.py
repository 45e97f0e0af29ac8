"""A complete AutoscalingConfig for each policy, since Serve adds its own delays to any policy."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from ray_ckpt.errors import ConfigError, Unsupported
from ray_ckpt.serve.autoscaling.headroom import HeadroomPolicy
from ray_ckpt.serve.autoscaling.policy import Policy
from ray_ckpt.serve.autoscaling.restore_aware import RestoreAwarePolicy

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingConfig

PACKAGE = "ray_ckpt.serve.autoscaling"
_MOST = 2**31 - 1  # Serve keeps its counts in 32 bits
NEEDS_RAY = "Autoscaling needs Ray Serve 2.55 or later: pip install 'ray-ckpt[ray]'"


def restore_aware_config(
    *,
    max_replicas: int,
    target_ongoing_requests: float = 5,
    wait_cost: float = 0.1,
    min_replicas: int = 0,
    initial_replicas: int | None = None,
) -> AutoscalingConfig:
    """Scale up at once on queueing, and down when idling has cost as much as a restart.

    `target_ongoing_requests` is what one replica runs at once: the deployment's
    `max_ongoing_requests`. `wait_cost` is the GPU-seconds that you would pay to spare one request
    one second of waiting. One replica starts at deployment, so that the snapshot gets made.
    """
    _check_count("min_replicas", min_replicas, 0)
    replicas = (min_replicas, initial_replicas, max_replicas)
    return _config(RestoreAwarePolicy, {"wait_cost": wait_cost}, target_ongoing_requests, *replicas)


def headroom_config(
    *,
    max_replicas: int,
    target_ongoing_requests: float = 5,
    queue_risk: float = 0.01,
    min_replicas: int = 1,
    initial_replicas: int | None = None,
) -> AutoscalingConfig:
    """Keep enough spare capacity to last until the next replica is up.

    `target_ongoing_requests` is what one replica runs at once: the deployment's
    `max_ongoing_requests`. `queue_risk` is the share of requests that may have to queue.
    """
    _check_count("min_replicas", min_replicas, 1)
    replicas = (min_replicas, initial_replicas, max_replicas)
    return _config(HeadroomPolicy, {"queue_risk": queue_risk}, target_ongoing_requests, *replicas)


def _config(
    policy: type[Policy],
    settings: dict[str, float],
    target: float,
    low: int,
    initial: int | None,
    high: int,
) -> AutoscalingConfig:
    if problems := policy.problems(settings):
        raise ConfigError(" ".join(problems))
    if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target < _MOST:
        raise ConfigError(
            f"target_ongoing_requests is {target!r}. Give the number of requests that one replica "
            "runs at once."
        )
    _check_count("max_replicas", high, max(low, 1))
    initial = max(low, 1) if initial is None else initial
    _check_count("initial_replicas", initial, low)
    if initial > high:
        raise ConfigError(f"initial_replicas is {initial}. Give at most max_replicas, {high}.")

    try:
        from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
    except ImportError as error:
        raise Unsupported(NEEDS_RAY) from error
    if "policy_kwargs" not in getattr(AutoscalingPolicy, "model_fields", ()):
        raise Unsupported(NEEDS_RAY)
    with warnings.catch_warnings():
        # Deprecated, but the variables that are to replace it have no effect yet.
        warnings.filterwarnings("ignore", "The `metrics_interval_s`", DeprecationWarning)
        return AutoscalingConfig(
            min_replicas=low,
            initial_replicas=initial,
            max_replicas=high,
            target_ongoing_requests=target,
            upscale_delay_s=0,
            downscale_delay_s=0,
            metrics_interval_s=0.25,
            look_back_period_s=0.5,
            # Named through the package, so that Serve pickles all of its modules by value.
            policy=AutoscalingPolicy(  # type: ignore[no-untyped-call]
                policy_function=f"{PACKAGE}:{policy.__name__}", policy_kwargs=settings
            ),
        )


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    if value > _MOST:
        raise ConfigError(f"{name} is too large. Give at most {_MOST}.")
