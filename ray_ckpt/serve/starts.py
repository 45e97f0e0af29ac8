"""What a replica tells the autoscaling policy and `ray-ckpt status` about its start and use."""

from typing import Any

import msgspec

from ray_ckpt.lifecycle.info import CheckpointInfo

START_SECONDS = "ray_ckpt_start_s"
CAPTURED = "ray_ckpt_captured"
REQUESTS = "ray_ckpt_requests"

_stats: dict[str, float] = {}  # a replica has a process to itself
_start: dict[str, Any] = {}


def report_start(info: CheckpointInfo, seconds: float) -> None:
    """Record how this replica came up, and how long its constructor took."""
    _stats.update({START_SECONDS: float(seconds), CAPTURED: float(info.origin == "captured")})
    _stats.setdefault(REQUESTS, 0.0)
    _start.update(msgspec.structs.asdict(info))


def last_start() -> dict[str, Any]:
    return _start


def report_request() -> None:
    """Count a request. Serve only samples ongoing requests, and so misses short ones."""
    _stats[REQUESTS] = _stats.get(REQUESTS, 0.0) + 1


def autoscaling_stats() -> dict[str, float]:
    """The entries to merge into `record_autoscaling_stats`."""
    return dict(_stats)
