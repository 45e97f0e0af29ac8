"""Carries an HTTP request or a WebSocket between a @checkpointable replica and its engine.

The engine runs the user's ASGI application and has no HTTP server, so this is not an HTTP proxy.
Each request is one remote call, in which both sides stream ASGI messages.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from ray_ckpt.errors import EngineDied
from ray_ckpt.rpc.link import Call, CallEnded

Routes = list[tuple[str, list[str] | None]]


async def forward(call: Call, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs in the Serve replica, and passes messages between the client and the engine."""
    with call:
        uploading = asyncio.create_task(_upload(call, scope, receive))
        try:
            while not (message := await call.receive()).last:
                await send(message.value())
            message.value()  # raises the application's exception, if there was one
        finally:
            uploading.cancel()


async def _upload(call: Call, scope: Scope, receive: Receive) -> None:
    with contextlib.suppress(CallEnded, EngineDied):
        while True:
            try:
                message = await receive()
            except Exception:  # Serve's proxy has died
                message = _disconnect(scope)
            await call.send(message)
            if message["type"].endswith(".disconnect"):
                return


def channels(call: Call, scope: Scope) -> tuple[Receive, Send]:
    """Runs in the engine, and returns the `receive` and `send` for the user's application."""
    last: Message | None = None

    async def receive() -> Message:
        nonlocal last
        if last is not None:
            return last
        try:
            message: Message = (await call.receive()).value()
        except (CallEnded, EngineDied):  # @serve.batch may still read a cancelled request
            message = _disconnect(scope)
        if message["type"].endswith(".disconnect"):
            last = message
        return message

    async def send(message: Message) -> None:
        with contextlib.suppress(CallEnded):  # Serve, too, drops what comes after a disconnect
            await call.send(message)

    return receive, send


def _disconnect(scope: Scope) -> Message:
    if scope["type"] == "websocket":
        return {"type": "websocket.disconnect", "code": 1005}
    return {"type": "http.disconnect"}


class Forwarded(Response):
    """Serve sends a Response by calling it. Calling this one runs the request in the engine."""

    def __init__(self, run: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._run(scope, receive, send)


class RouteTable:
    """The paths of the engine's app, from which Serve takes the route in metrics and logs."""

    def __init__(self, routes: Routes | None) -> None:
        self.router = Router()
        for path, methods in routes or ():
            try:
                route = Route(path or "/", self.router)
            except (AssertionError, ValueError):
                continue  # a path convertor that only the engine knows
            route.methods = set(methods) if methods else None
            self.router.routes.append(route)
        self.routes: list[Any] = self.router.routes

    def add_exception_handler(self, *_: object) -> None:
        """Older Ray takes every app for Starlette's. The engine's app gets the real handlers."""
