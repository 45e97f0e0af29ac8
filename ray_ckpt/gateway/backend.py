"""What the gateway's routes need from whatever runs the models."""

from typing import Protocol

from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.pool.status import Status


class Backend(Protocol):
    """What runs the models: this node's pool, or the pools of a Ray Serve deployment."""

    @property
    def config(self) -> Config: ...

    @property
    def is_healthy(self) -> bool: ...

    async def status(self) -> list[Status]: ...

    async def adapters(self) -> AdaptersByModel: ...

    async def restart(self, name: str) -> None: ...

    async def reload(self) -> None:
        """Reads the models file again. A mistake in it is a ConfigError, and changes nothing."""

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        """Wakes the model, and passes its response to `send`. A failure is an ApiError."""
