"""The ways in which a launch ends without a server of ours."""

from ray_ckpt.errors import CheckpointError, ConfigError


class Declined(CheckpointError):
    """No snapshot can be made of this launch, but SGLang's own launcher can run it."""

    cause = "not_capturable"


class WrongFlags(ConfigError):
    """SGLang's parser would not accept the flags, and can say best why."""


class ServerExited(CheckpointError):
    """SGLang ended before it served. Its own log says why."""

    cause = "engine_died"

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"SGLang exited with status {self.status} before it was ready: see its log."
