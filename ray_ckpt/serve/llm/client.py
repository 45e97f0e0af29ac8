"""How the replica reaches its server: over HTTP for requests, and by a call for everything else."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp

from ray_ckpt.gateway.proxy.server_side import ServerSide
from ray_ckpt.workloads.server.listen import LOOPBACK

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.workloads.server.inside.frontend import Frontend

_END_OF_EVENT = b"\n\n"


class Client:
    def __init__(self, tree: Tree, frontend: Frontend, port: int, api_key: str) -> None:
        """Call this on the replica's event loop."""
        self._tree = tree
        self._frontend = frontend
        self._server = ServerSide((LOOPBACK, port))
        self._authorization = {"Authorization": f"Bearer {api_key}"}

    async def post(
        self, path: str, body: bytes | aiohttp.FormData, headers: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        """Bytes are sent as JSON. Cancelling closes the connection, which aborts the request."""
        data = body() if isinstance(body, aiohttp.FormData) else body
        kind = "application/json" if isinstance(data, bytes) else data.content_type
        headers = {**(headers or {}), **self._authorization, "Content-Type": kind}
        server = self._server
        return await server.session.post(server.origin + path, data=data, headers=headers)

    def metrics(self) -> str:
        """Return the server's /metrics. A request over HTTP would add a line to its log."""
        for path in ("/metrics", "/metrics/"):  # either may redirect to the other
            status, body = self._tree.main.call(self._frontend.send, "GET", path, {}, None)
            if status == 200:
                return body.decode()
        raise ConnectionError(f"/metrics answered {status}")

    def lacks(self, *names: str) -> list[str]:
        return self._tree.main.call(self._frontend.lacks, list(names))

    def read(self, name: str) -> Any:
        """Return the attribute of the server's state that has this dotted name."""
        return pickle.loads(self._tree.main.call(self._frontend.use, name, None))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method of the server's state that has this dotted name."""
        arguments = pickle.dumps((args, kwargs))
        return pickle.loads(self._tree.main.call(self._frontend.use, name, arguments, timeout=None))

    async def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(self.call, name, *args, **kwargs)

    async def close(self) -> None:
        await self._server.session.close()


async def events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yield each server-sent event with its blank line. Leaving early aborts the request."""
    async with response:
        rest = b""
        async for data in response.content.iter_any():
            *complete, rest = (rest + data).split(_END_OF_EVENT)
            for event in complete:
                yield event + _END_OF_EVENT
