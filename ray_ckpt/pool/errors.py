"""Why a pool turns a request down.

An error's `cause` is one fixed word for its kind of failure, which metrics and API errors show.
"""

from ray_ckpt.errors import CheckpointError, ConfigError


class UnknownModel(ConfigError):
    pass


class QueueFull(CheckpointError):
    cause = "no_room"


class Blocked(CheckpointError):
    """A request has waited for `max_wait`, because a long request keeps a model awake."""

    cause = "blocked"


class Replaced(CheckpointError):
    """A request was still waiting when a new version took its model's place."""


class ChangesLost(CheckpointError):
    """A model has ended after a change such as new weights, which a new start would lack."""

    cause = "changes_lost"


class Unavailable(CheckpointError):
    """The model has failed, and is not tried again for `retry_after` seconds."""

    retry_after: float = 1
