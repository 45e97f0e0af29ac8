"""The ways in which a launch ends without a server."""

from ray_ckpt.errors import CheckpointError, ConfigError


class Declined(CheckpointError):
    """No snapshot can be made of this launch, but the server's own launcher can run it."""

    cause = "not_capturable"


class WrongFlags(ConfigError):
    """The server's parser would not accept the flags, so we let it print its own error."""


class ServerExited(CheckpointError):
    """The server ended before it served. Its own log says why."""

    cause = "engine_died"

    def __init__(self, name: str, status: int) -> None:
        super().__init__(name, status)
        self.name = name
        self.status = status

    def __str__(self) -> str:
        return f"{self.name} exited with status {self.status} before it was ready: see its log."
