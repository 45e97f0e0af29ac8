"""`ray-ckpt launch` as a Ray Serve deployment: it runs a command, and forwards to it."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import application, deployment

__all__ = ["Command", "build"]

Command = deployment("command", "Command")


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `args` are those of `Command.bind`."""
    return application(Command, "command", args)
