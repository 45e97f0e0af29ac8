"""The exception tree. Each message names the cause and the fix."""


class CheckpointError(Exception):
    """Base of every error that ray-ckpt raises."""

    cause = "error"  # a short, fixed word for metrics


class ConfigError(CheckpointError, ValueError):
    """A setting is wrong. Never answered with a cold start."""

    cause = "config"


class Unsupported(CheckpointError):
    """This node lacks something that snapshots need."""

    cause = "unsupported"


class NotCapturable(CheckpointError):
    """The workload holds or does something that a snapshot cannot keep."""

    cause = "not_capturable"


class NoSnapshot(CheckpointError):
    """No stored snapshot may be used."""

    cause = "miss"


class Damaged(CheckpointError):
    """Stored bytes are missing or differ from what was written."""

    cause = "damaged"


class StoreError(CheckpointError):
    """The store or the node cache cannot be used."""

    cause = "store"


class NoRoom(CheckpointError):
    """Too little RAM, disk or GPU memory. Nothing was lost."""

    cause = "no_room"


class RestoreFailed(CheckpointError):
    """CRIU, the driver, a hook or the canary rejected a restore."""

    cause = "restore_failed"


class EngineDied(CheckpointError):
    """The engine's process ended or stopped answering."""

    cause = "engine_died"
