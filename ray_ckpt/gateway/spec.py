"""How one model's server is started, and how requests reach it."""

from typing import Literal

import msgspec

from ray_ckpt.settings import Options

Kind = Literal["sglang", "vllm", "command"]


class ServerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A change to any of this restarts the model."""

    name: str
    kind: Kind
    words: list[str]  # flags, or a command
    options: Options
    env: dict[str, str] = {}
    python: str | None = None
    gpus: int = 1
    timeout: float | None = None
    # Of a command.
    port: int = 0
    ready: str | None = None
    warmup: str | None = None
    stop_timeout: float = 30  # seconds between SIGTERM and SIGKILL


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """A change to this leaves the model running."""

    adapters: tuple[str, ...] = ()
    served_name: str | None = None  # the server's name for it, if the server has several models
    client_routes: tuple[str, ...] = ()  # more routes that change nothing
