"""The object that a Serve replica has in place of the user's. It passes calls to the engine."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from ray import serve
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from ray_ckpt.errors import EngineDied, Unsupported
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.rpc.codec import Unopened
from ray_ckpt.rpc.link import Args, Call, Message, Method
from ray_ckpt.serve import asgi, grpc_calls, starts, telemetry, undecorated
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.runner import ServeRunner
from ray_ckpt.serve.internals import ray_context, ray_names, ray_worker
from ray_ckpt.serve.replica import end_actor, is_autoscaled, start_and_report
from ray_ckpt.serve.workload import ServeWorkload

# The name of the method that `ray-ckpt build` calls, to wait until the snapshot is in the store.
PUBLISHED = "_ray_ckpt_published"
# The methods that Serve itself calls on a deployment. They are not requests.
_HOOKS = (
    "reconfigure",
    "record_autoscaling_stats",
    "record_routing_stats",
    "record_replica_metadata",
)


def new_replica(blueprint: Blueprint) -> Any:
    """Return the object on which Serve then calls `__init__`: a Shell, if one can be used."""
    if not ray_worker.in_replica():
        return _undecorated(blueprint, "it does not run in a Ray actor")
    telemetry.log_to_serve()
    obstacle = Unsupported(blueprint.obstacle) if blueprint.obstacle else ray_names.missing()
    if obstacle:
        return _undecorated(blueprint, undecorated.reason_unless_required(blueprint, obstacle))
    kind = _ingress_shell() if blueprint.ingress else Shell
    shell = kind.__new__(kind)
    shell._relay = _Relay(blueprint)
    return shell


def _undecorated(blueprint: Blueprint, reason: str) -> Any:
    """Return an object of the user's own class, to run in this process without snapshots."""
    starts.report_start(undecorated.report(blueprint.name, reason), 0)
    cls = blueprint.load()
    return cls.__new__(cls)


class Shell:
    """Has only the user's methods, since Serve finds hooks and methods by their names.

    All of our own state and logic is in `_Relay`.
    """

    _relay: _Relay

    async def __init__(self, /, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        relay = self._relay
        vars(self)["__del__"] = relay.close
        await relay.start(args, kwargs)
        # The engine's object also inherits methods from Serve's base classes, as this one does.
        # Those run here, and are not forwarded.
        own = {name for name in dir(self) if name != "__call__"}
        vars(self).update({name: it for name, it in relay.methods().items() if name not in own})
        if isinstance(self, ray_context.asgi_wrapper()):
            ray_worker.adopt_asgi_app(self, asgi.RouteTable(relay.workload.surface.routes))


@functools.cache
def _ingress_shell() -> type[Shell]:
    """Return the Shell for @serve.ingress. Ray's private base class is looked up only now."""

    class IngressShell(Shell, ray_context.asgi_wrapper()):  # type: ignore[misc]
        @property
        def docs_path(self) -> str | None:
            return self._relay.workload.surface.docs_path

        def __del__(self) -> None:
            """Hides the base class's async `__del__` from the garbage collector.

            Serve does not call this, but the `__del__` that `__init__` puts on the instance.
            """

    return IngressShell


class _Relay:
    """Starts and stops a Shell's engine, and makes the methods that forward calls to it."""

    workload: ServeWorkload

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._replica: Replica | None = None
        # When the user's event loop was last pinged, and the future of its answer.
        self._loop_ping: tuple[float, asyncio.Future[Any]] | None = None

    async def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        loop = asyncio.get_running_loop()
        app_name = serve.get_replica_context().app_name
        self.workload = ServeWorkload(self._blueprint, args, kwargs, loop, app_name)
        options = self._blueprint.options
        self._replica = await start_and_report(lambda: startup.start(self.workload, options))
        assert self.workload.connection is not None
        self.workload.connection.on_death = end_actor

    def methods(self) -> dict[str, Callable[..., Any]]:
        found = self.workload.surface.methods
        methods = {name: self._method(name, parameters) for name, parameters in found.items()}
        if self._blueprint.ingress:
            methods["__call__"] = self._asgi
        if is_autoscaled():
            methods["record_autoscaling_stats"] = self._autoscaling_stats
        return methods | {"check_health": self._check_health, PUBLISHED: self._published}

    async def close(self) -> None:
        if (replica := self._replica) is None:
            return
        self._replica = None
        connection = self.workload.connection
        assert connection is not None
        connection.on_death = None
        try:
            await self.workload.link.call(ServeRunner.on_finish)
        except EngineDied:
            pass
        finally:
            connection.close(f"The replica of {self.workload.name} has shut down.")
            await asyncio.to_thread(replica.close)

    def _method(self, name: str, parameters: tuple[str, ...]) -> Callable[..., Any]:
        """Make the stub of one of the user's methods.

        Serve looks in a method's signature for certain `parameters`, so the stub declares them too.
        """

        async def method(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and isinstance(args[0], Request):
                return asgi.Forwarded(functools.partial(self._http, name))
            starts.report_request()
            request = ray_context.request_state()
            if request.get("grpc_context") and grpc_calls.is_direct(args):
                message = None if grpc_calls.is_stream(args[0]) else args[0]
                call = self._open(ServeRunner.on_grpc, name, request, message, kwargs)
                return await grpc_calls.forward(call, request["grpc_context"], args[0])
            return await self._call(name, request, args, kwargs)

        async def hook(*args: Any, **kwargs: Any) -> Any:
            return await self._hook(name, *args, **kwargs)

        stub: Any = hook if name in _HOOKS else method
        stub.__name__ = stub.__qualname__ = name
        stub.__signature__ = inspect.Signature(
            [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
            + [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in parameters]
        )
        return stub  # type: ignore[no-any-return]

    def _open(self, method: Method[*Args, Any], *args: *Args) -> Call:
        self.workload.follow_replica()
        link = self.workload.link
        return link.open(link.request(method, *args))

    async def _call(self, name: str, request: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """Forward a handle's call. Return its result, or its items if the method is a generator."""
        call = self._open(ServeRunner.on_request, name, request, args, kwargs)
        try:
            message = await call.receive()
        except BaseException:
            call.cancel()
            raise
        if message.last:
            return _pass_on(message)
        items = _items(call)
        # If the caller did not ask for a stream, Serve drops the generator without starting it. The
        # call must be cancelled then too.
        weakref.finalize(items, self.workload.loop.call_soon_threadsafe, call.cancel).atexit = False
        return items

    async def _asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._http(None, scope, receive, send)

    async def _http(self, name: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward a request to the method with this name, or to the ASGI application if None."""
        starts.report_request()
        call = self._open(ServeRunner.on_http, name, ray_context.request_state(), scope)
        await asgi.forward(call, scope, receive, send)

    async def _hook(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._open(ServeRunner.on_hook, name, args, kwargs) as call:
            return (await call.receive()).value()

    async def _check_health(self) -> Any:
        if "check_health" in self.workload.surface.methods:
            return await self._hook("check_health")
        # Check what Serve checks in an ordinary replica. The process must answer at once, but the
        # user's event loop may be blocked for a long time before it counts as stuck.
        assert self.workload.connection is not None
        self.workload.follow_replica()
        await self.workload.connection.links[1].call(Bridge.on_ping)
        if self._loop_ping is None or self._loop_ping[1].done():
            answer = asyncio.ensure_future(self.workload.link.call(ServeRunner.on_ping))
            self._loop_ping = (time.monotonic(), answer)
        elif 0 < ray_worker.stuck_after() < (blocked := time.monotonic() - self._loop_ping[0]):
            raise EngineDied(f"The event loop of {self.workload.name} is stuck ({blocked:.0f} s).")
        return None

    async def _autoscaling_stats(self) -> dict[str, float]:
        name = "record_autoscaling_stats"
        own = await self._hook(name) if name in self.workload.surface.methods else {}
        return {**starts.autoscaling_stats(), **own} if isinstance(own, dict) else own

    async def _published(self) -> dict[str, Any]:
        assert self._replica is not None
        await asyncio.to_thread(self._replica.wait_published)
        return msgspec.structs.asdict(self._replica.info)


async def _items(call: Call) -> AsyncGenerator[Any, None]:
    with call:
        await call.send(None)  # tells the engine to start the generator
        while not (message := await call.receive()).last:
            yield _pass_on(message)
        message.value()


def _pass_on(message: Message) -> Any:
    """Return a message's value for Serve to send to the caller.

    A tensor or an object of the user's stays pickled until the caller loads it, so that this
    process does not have to import its module.
    """
    if message.failed or message.packed.plain:
        return message.value()
    return Unopened(b"".join(message.packed.chunks), message.packed.buffers)
