"""What operators see of a start: a line in the replica's log, and Ray metrics."""

from __future__ import annotations

import functools
import logging
from typing import Any

from ray.serve import metrics

from ray_ckpt.lifecycle.info import CheckpointInfo

_SECONDS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 40, 80, 160, 320, 640]


class _ToServe(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        target = logging.getLogger("ray.serve")
        if target.isEnabledFor(record.levelno):
            target.handle(record)


def log_to_serve() -> None:
    """Send ray-ckpt's log records to the replica's own log, in Serve's format."""
    logger = logging.getLogger("ray_ckpt")
    logger.handlers[:] = [_ToServe()]
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def flush_logs() -> None:
    for handler in logging.getLogger("ray.serve").handlers:
        handler.flush()


def record_start(info: CheckpointInfo) -> None:
    starts, seconds, size, _ = _instruments()
    tags = {"origin": info.origin, "tier": info.tier or "none"}
    starts.inc(tags=tags)
    for phase, value in info.timings.items():
        seconds.observe(value, tags={**tags, "phase": phase})
    if info.size:
        size.inc(info.size, tags=tags)
    if info.cause:
        record_failure(info.cause)


def record_failure(cause: str) -> None:
    _instruments()[3].inc(tags={"cause": cause})


@functools.cache
def _instruments() -> tuple[Any, Any, Any, Any]:
    """Create the metrics on first use, since Serve tags them with the current replica."""
    tag_names: Any = ("origin", "tier")
    with_phase: Any = (*tag_names, "phase")
    return (
        metrics.Counter("ckpt_starts", "Replica starts.", tag_names),
        metrics.Histogram("ckpt_start_seconds", "Time of a start, by phase.", _SECONDS, with_phase),
        # The size is a counter, because Ray forgets a gauge that is not set every few seconds.
        metrics.Counter("ckpt_snapshot_bytes", "Size of the replica's snapshot.", tag_names),
        metrics.Counter("ckpt_failures", "Starts that did not restore, by cause.", ("cause",)),
    )
