"""Builds a complete AutoscalingConfig for each policy.

Naming the policy alone is not enough, since Serve adds its own long delays to any policy.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from ray_ckpt.errors import ConfigError, Unsupported
from ray_ckpt.serve.autoscaling.headroom import HeadroomPolicy
from ray_ckpt.serve.autoscaling.policy import Policy
from ray_ckpt.serve.autoscaling.restore_aware import RestoreAwarePolicy

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingConfig

PACKAGE = "ray_ckpt.serve.autoscaling"
_MOST = 2**31 - 1  # Serve keeps its counts in 32 bits.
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
    check_number("min_replicas", min_replicas, int, 0)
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
    check_number("min_replicas", min_replicas, int, 1)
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
    check_number("target_ongoing_requests", target, float, 1e-6)
    check_number("max_replicas", high, int, max(low, 1))
    initial = max(low, 1) if initial is None else initial
    check_number("initial_replicas", initial, int, low, high)

    try:
        from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
    except ImportError as error:
        raise Unsupported(NEEDS_RAY) from error
    if "policy_kwargs" not in getattr(AutoscalingPolicy, "model_fields", ()):
        raise Unsupported(NEEDS_RAY)
    with warnings.catch_warnings():
        # Ray deprecates this setting, but the variables that are to replace it have no effect yet.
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
            # Naming the policy through its package makes Serve pickle the whole package.
            policy=AutoscalingPolicy(  # type: ignore[no-untyped-call]
                policy_function=f"{PACKAGE}:{policy.__name__}", policy_kwargs=settings
            ),
        )


def check_number(name: str, value: Any, kind: type, least: float, most: float = _MOST) -> Any:
    """Return the value, or raise ConfigError. `kind` is int, or float for any real number."""
    plain = float(value) if isinstance(value, float) else value  # msgspec refuses NumPy's subclass.
    try:
        msgspec.convert(plain, Annotated[kind, msgspec.Meta(ge=least, le=most)])
    except msgspec.ValidationError:
        wanted = "a whole number" if kind is int else "a number"
        raise ConfigError(
            f"{name} is {value!r}.", fix=f"Give {wanted} from {least} to {most}."
        ) from None
    return value
