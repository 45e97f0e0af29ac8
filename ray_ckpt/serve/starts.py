"""What a replica tells the autoscaling policy and `ray-ckpt status` about its start and use."""

from typing import Any

import msgspec

from ray_ckpt.lifecycle.info import CheckpointInfo

# The names of the custom metrics that the autoscaling policies read.
START_SECONDS = "ray_ckpt_start_s"
CAPTURED = "ray_ckpt_captured"
REQUESTS = "ray_ckpt_requests"

# These can be global, because each replica has a process to itself.
_stats: dict[str, float] = {}
_start: dict[str, Any] = {}


def report_start(info: CheckpointInfo, seconds: float) -> None:
    """Record how this replica came up, and how long its constructor took."""
    _stats.update({START_SECONDS: float(seconds), CAPTURED: float(info.origin == "captured")})
    _stats.setdefault(REQUESTS, 0.0)
    _start.update(msgspec.structs.asdict(info))


def last_start() -> dict[str, Any]:
    """Return the fields of this replica's CheckpointInfo. It is empty until it has started."""
    return _start


def report_request() -> None:
    """Count a request. Serve only samples ongoing requests, and so misses short ones."""
    _stats[REQUESTS] = _stats.get(REQUESTS, 0.0) + 1


def autoscaling_stats() -> dict[str, float]:
    """Return the custom metrics, to be merged into the result of `record_autoscaling_stats`."""
    return dict(_stats)
