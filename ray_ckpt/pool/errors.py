"""Why a pool turns a request down."""

from ray_ckpt.errors import CheckpointError, ConfigError


class UnknownModel(ConfigError):
    pass


class QueueFull(CheckpointError):
    cause = "no_room"


class ChangesLost(CheckpointError):
    """A server that was changed has ended, and a new start would answer as before the change."""

    cause = "changes_lost"


class Unavailable(CheckpointError):
    """The model has failed, and is not tried again for `retry_after` seconds."""

    def __init__(self, message: str, cause: str = "error", retry_after: float = 1) -> None:
        super().__init__(message)
        self.cause = cause
        self.retry_after = retry_after
