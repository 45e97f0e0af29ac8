"""Why a pool turns a request down."""

from ray_ckpt.errors import CheckpointError, ConfigError


class UnknownModel(ConfigError):
    pass


class QueueFull(CheckpointError):
    cause = "no_room"


class ChangesLost(CheckpointError):
    """A model has ended after a change such as new weights, which a new start would lack."""

    cause = "changes_lost"


class Unavailable(CheckpointError):
    """The model has failed, and is not tried again for `retry_after` seconds."""

    retry_after: float = 1
