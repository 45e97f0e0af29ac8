"""What a replica tells the autoscaling policy about its start."""

from ray_ckpt.engine.info import CheckpointInfo

START_SECONDS = "ray_ckpt_start_s"
RESTORED = "ray_ckpt_restored"

_stats: dict[str, float] = {}  # a replica has a process to itself


def report_start(info: CheckpointInfo, seconds: float) -> None:
    """Record how this replica came up, and how long its constructor took."""
    _stats.update({START_SECONDS: float(seconds), RESTORED: float(info.origin == "restored")})


def autoscaling_stats() -> dict[str, float]:
    """The entries to merge into `record_autoscaling_stats`; none before `report_start`."""
    return dict(_stats)
