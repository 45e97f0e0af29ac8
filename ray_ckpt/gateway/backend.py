"""What the gateway's routes need from whatever runs the models."""

from typing import Protocol

from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.listing import Cards
from ray_ckpt.gateway.output import Cursor, Excerpt
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.pool.status import NodeStatus, Status


class Backend(Protocol):
    """What runs the models: this node's pool, or the pools of a Ray Serve deployment."""

    @property
    def config(self) -> Config: ...

    @property
    def is_healthy(self) -> bool: ...

    async def status(self) -> list[Status]: ...

    async def nodes(self, timeline_seconds: float) -> list[NodeStatus]: ...

    async def adapters(self) -> AdaptersByModel: ...

    async def cards(self) -> dict[str, Cards]:
        """By model, what its server said of itself in /v1/models when it was last asked."""

    async def output(self, name: str, after: Cursor) -> Excerpt: ...

    async def load(self, name: str) -> None:
        """Returns once the model is awake."""

    async def unload(self, name: str) -> None:
        """Returns once the model has left the GPU."""

    async def restart(self, name: str) -> None:
        """Has the model stopped, and does not wait for that."""

    async def reload(self) -> dict[str, str]:
        """Reads the models file again. A mistake in it is a ConfigError, and changes nothing.

        Returns once each changed model was tried, with the reason for each that has failed.
        """

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        """Wakes the model, and passes its response to `send`. A failure is an ApiError."""
