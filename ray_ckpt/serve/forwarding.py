"""Runs the HTTP proxy in a Ray Serve replica."""

import logging
import socket
from collections.abc import Callable
from typing import Any

from ray import serve
from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from ray_ckpt.errors import EngineDied
from ray_ckpt.gateway.proxy.client_side import ClientSide
from ray_ckpt.gateway.proxy.request import HttpRequest
from ray_ckpt.gateway.proxy.server_side import CONNECTION_ERRORS, ServerSide
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.serve import starts

log = logging.getLogger("ray_ckpt")


def ingress(replica_class: type) -> Any:
    """A class decorator. Requests then go to the replica's `forwarder`, an ASGI application.

    A plain `__call__` method would not do, since Serve gives it no WebSockets.
    """
    return serve.ingress(_build_app)(replica_class)


def _build_app() -> Starlette:
    app = Starlette()  # it answers the lifespan messages, and has no routes
    app.router.default = _call_forwarder
    return app


async def _call_forwarder(scope: Scope, receive: Receive, send: Send) -> None:
    replica: Any = serve.get_replica_context().servable_object
    await replica.forwarder(scope, receive, send)


class Forwarder:
    """An ASGI application that passes every request to the one server that a replica runs."""

    def __init__(
        self, host: str, port: int, new_socket: Callable[[], socket.socket] | None = None
    ) -> None:
        """If the server is in a private network, `new_socket` makes sockets that can reach it."""
        self._server = ServerSide((host, port), new_socket)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        starts.report_request()
        request = HttpRequest.from_scope(scope)
        client = ClientSide(request, receive, send)
        await client.serve(lambda: self._forward(request, client))

    async def close(self) -> None:
        await self._server.session.close()

    async def _forward(self, request: HttpRequest, client: ClientSide) -> None:
        await client.start_body()
        try:
            response = await self._server.send(request)
            await response.pass_to(client.send)
        except (*CONNECTION_ERRORS, EngineDied) as error:
            # The error may quote what the server has sent, so it goes only to the log.
            log.warning("The connection to the server broke: %s", error)
            message = "The connection to the server broke. The log says how."
            raise ApiError(502, "engine_died", message) from None
