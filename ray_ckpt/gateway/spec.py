"""How one model's server is started. A change to any of it restarts that model."""

from typing import Literal

import msgspec

from ray_ckpt.settings import Options

Kind = Literal["sglang", "vllm", "command"]


class ServerSpec(msgspec.Struct, frozen=True, kw_only=True):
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
