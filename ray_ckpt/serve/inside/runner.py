"""Runs a deployment's class in the engine the way that a Serve replica would."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import socket
from collections.abc import Callable
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response

from ray_ckpt.errors import NotCapturable
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.rpc.link import Call
from ray_ckpt.serve import asgi, grpc_calls
from ray_ckpt.serve.inside import context, reporting
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.cluster import Client
from ray_ckpt.serve.inside.handles import Children, Handles
from ray_ckpt.serve.inside.worker import new_loop
from ray_ckpt.serve.internals import ray_classes, ray_context, ray_patches
from ray_ckpt.serve.surface import Surface, surface_of
from ray_ckpt.workloads.python.inside.runner import Runner, is_generator
from ray_ckpt.workloads.python.inside.thread_pool import ThreadPool

logger = logging.getLogger("ray.serve")


class ServeRunner(Runner):
    """The owner calls the `on_*` methods. See serve/shell.py and serve/workload.py."""

    def __init__(self, threads: ThreadPool) -> None:
        super().__init__(threads, ray_classes.codec(), new_loop())
        self._sync_in_threads = True
        self._replica = context.ReplicaView()
        self._bridge = Bridge(self.codec)
        self._handles = Handles(self._bridge, self._replica)
        self._client = Client(self._bridge, self._handles, self._replica)
        self._metrics = reporting.Metrics(self._bridge, self._replica)
        self._takes_request: dict[str, bool] = {}
        reporting.Logs(self._bridge)

    async def attach(self, sockets: list[socket.socket]) -> None:
        await super().attach(sockets)
        await self._bridge.attach(sockets[1])

    async def detach(self) -> None:
        await super().detach()
        await self._bridge.attach(None)

    async def in_thread(self, function: Callable[[], Any]) -> Any:
        # In Serve, sync methods and FastAPI's sync routes share this limit on threads.
        async with anyio.to_thread.current_default_thread_limiter():
            return await super().in_thread(function)

    async def run_sync(self, function: Callable[[], Any]) -> Any:
        plain = inspect.isroutine(getattr(function, "func", function))
        return await self.in_thread(function) if plain and self._sync_in_threads else function()

    async def send_items(
        self, call: Call, items: Any, pack: Callable[[Any], Any] | None = None
    ) -> None:
        if self._sync_in_threads or not inspect.isgenerator(items):
            return await super().send_items(call, items, pack)
        with contextlib.closing(items):
            for item in items:
                await call.send((pack or self.codec.pack)(item))

    async def run_like_init(self, function: Callable[[], Any]) -> None:
        """Run it on the event loop even if it is not async, as Serve runs `__init__`."""
        if inspect.isawaitable(result := function()):
            await result

    async def construct(self, cls: Any, args: Any, kwargs: Any) -> None:
        self._handles.loading_arguments = False
        self.instance = instance = cls.__new__(cls)
        await self.run_like_init(functools.partial(instance.__init__, *args, **kwargs))
        if isinstance(instance, ray_context.asgi_wrapper()):
            await ray_patches.start_asgi_app(instance)
        self._replica.context.servable_object = instance

    async def destruct(self) -> None:
        try:
            await super().destruct()
            await ray_patches.unload_multiplexed(self.instance)
        finally:
            await self._bridge.flush()

    async def on_replica(self, _: Call, state: Any, log_level: int, sync_in_threads: bool) -> None:
        """Take on the replica's context and settings, at a start or after they have changed."""
        self._replica.update(state)
        self._handles.follow_replica()
        self._sync_in_threads = sync_in_threads
        logger.setLevel(log_level)
        limit = ray_patches.max_ongoing_requests(self._replica.context)
        anyio.to_thread.current_default_thread_limiter().total_tokens = limit

    async def on_initialize(self, _: Call, data: bytes, buffers: Any, ids: dict[str, str]) -> None:
        self._handles.loading_arguments = True
        try:
            await super().on_initialize(_, data, buffers, ids)
        finally:
            await self._bridge.flush()

    async def on_before_snapshot(self, call: Call) -> None:
        name = type(self.instance).__name__
        if read := sorted(self._replica.read & context.PLACEMENT):
            raise NotCapturable(
                f"{name} reads the replica's {read[0]} while it starts, so every copy would act as "
                "this replica.",
                fix="Read it in after_restore() or reconfigure().",
            )
        await super().on_before_snapshot(call)
        await self._bridge.flush()

    async def on_activate(self, call: Call, info: CheckpointInfo) -> None:
        await super().on_activate(call, info)
        self._metrics.start_sending()
        self._client.announce_models()

    async def on_surface(self, _: Call) -> Surface:
        return surface_of(self.instance)

    async def on_ping(self, _: Call) -> None:
        """Its answer shows the owner that the user's event loop is not blocked."""

    async def on_hook(self, _: Call, name: str, args: Any, kwargs: Any) -> Any:
        return await self.run(getattr(self.instance, name), *args, **kwargs)

    async def on_request(self, call: Call, name: str, request: Any, args: Any, kwargs: Any) -> Any:
        """Run a method for a handle call."""
        ray_context.enter_request(request)
        with Children():
            result = await self.run(getattr(self.instance, name), *args, **kwargs)
            if not is_generator(result):
                return result
            # Say that this is a generator, and start it only once Serve asks for an item. Only
            # Serve knows whether the caller wants a stream.
            await call.send(None)
            await call.receive()
            await self.send_items(call, result)

    async def on_http(self, call: Call, name: str | None, request: Any, scope: Any) -> None:
        """Serve an HTTP request with the named method, or with the ASGI application if None."""
        ray_context.enter_request(request)
        receive, send = asgi.channels(call, scope)
        with Children():
            if name is None:
                await self.instance(scope, receive, send)
                return
            method = getattr(self.instance, name)
            if name not in self._takes_request:
                self._takes_request[name] = bool(inspect.signature(method).parameters)
            args = [Request(scope, receive, send)] if self._takes_request[name] else []
            result = await self.run(method, *args)
            if is_generator(result):
                raise TypeError(f"{name}() is a generator. Return a StreamingResponse instead.")
            respond = result if isinstance(result, Response) else ray_patches.plain_response(result)
            await respond(scope, receive, send)

    async def on_grpc(self, call: Call, name: str, request: Any, message: Any, kwargs: Any) -> Any:
        """Serve a gRPC request. `message` is None if the client sends a stream of them."""

        def answer(kind: str, value: Any = None) -> Any:
            return self.codec.pack((kind, value, vars(request["grpc_context"])))

        ray_context.enter_request(request)
        message = grpc_calls.input_stream(call) if message is None else message
        with Children():
            try:
                result = await self.run(getattr(self.instance, name), message, **kwargs)
                if not is_generator(result):
                    return result
                await call.send(answer(grpc_calls.GENERATOR))
                await self.send_items(call, result, functools.partial(answer, grpc_calls.ITEM))
            finally:
                await call.send(answer(grpc_calls.STATE))
