"""Makes DeploymentHandles work in an engine.

The handles are Serve's own. Only their router is ours, and it has the owner make each call.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import weakref
from typing import Any, NoReturn

from ray.exceptions import GetTimeoutError
from ray.serve.exceptions import RayServeException, RequestCancelledError
from ray.serve.handle import DeploymentHandle

from ray_ckpt.errors import Unsupported
from ray_ckpt.rpc.link import Call, CallEnded, Message
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import ReplicaView
from ray_ckpt.serve.internals import ray_context, ray_patches
from ray_ckpt.serve.services import Services

_children: contextvars.ContextVar[Children] = contextvars.ContextVar("children")


class Children(set["weakref.ref[_Result]"]):
    """A context manager around a request. It collects the handle calls that the request makes.

    If the request is cancelled, they are cancelled too, as they are in an ordinary replica.
    """

    def __enter__(self) -> None:
        _children.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self and isinstance(error, asyncio.CancelledError | CallEnded):
            for reference in list(self):
                if child := reference():
                    child.cancel()


class Handles:
    """Keeps track of the handles to deployments of the replica's own application.

    A snapshot may be restored in another application, and those handles must then point there.
    """

    def __init__(self, bridge: Bridge, replica: ReplicaView) -> None:
        self.bridge = bridge
        self._replica = replica
        self.loading_arguments = False  # true while the constructor's arguments are unpickled
        self._own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._own_ids: set[str] = set()  # a handle made by `handle.options()` has the same id
        self._made: dict[tuple[str, str | None], Any] = {}
        ray_patches.replace_routers(self._router, self._track)

    def make(self, name: str, app: str) -> Any:
        # If the user names no application, Serve passes the context's own string object. So `is`
        # tells that case from a user who wrote out the name, whose handle must not move.
        own = app is self._replica.context.app_name
        key = (name, None if own else app)
        if key not in self._made:
            handle: Any = DeploymentHandle(name, app)
            self._made[key] = handle
            if own:
                self._own_ids.add(handle.handle_id)
                self._track(handle)
        return self._made[key]

    def follow_replica(self) -> None:
        """Point the handles to our own application at the one that the replica is in now."""
        for handle in list(self._own.values()):
            ray_patches.move_handle(handle, self._replica.context.app_name)

    def app_of(self, handle_id: str, named: str) -> str:
        """Return the application that a handle's calls go to. It was made for `named`."""
        return str(self._replica.context.app_name) if handle_id in self._own_ids else named

    def _track(self, handle: Any) -> None:
        if self.loading_arguments and handle.app_name == self._replica.context.app_name:
            self._own_ids.add(handle.handle_id)
        if handle.handle_id in self._own_ids:
            self._own[id(handle)] = handle

    def _router(self, handle_id: str, deployment_id: Any, handle_options: Any, **_: Any) -> Any:
        return _Router(self, handle_id, deployment_id, handle_options)


class _Router:
    """Replaces Serve's Router, and has the methods that a DeploymentHandle calls."""

    def __init__(self, handles: Handles, handle_id: str, deployment: Any, options: Any) -> None:
        self._handles = handles
        self._handle_id = handle_id
        self._deployment = deployment
        self._prefer_local, self._threaded = ray_patches.router_options(options)
        self._bridge = handles.bridge
        self.event_loop = self._bridge.loop

    def running_replicas_populated(self) -> bool:
        return True

    def assign_request(self, metadata: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _Result(self._bridge, metadata, self._request(metadata, args, kwargs))
        if (children := _children.get(None)) is not None:
            children.add(weakref.ref(result, children.discard))
        return self._finished_future(result)

    async def broadcast(
        self, metadata: Any, /, *args: Any, **kwargs: Any
    ) -> list[_BroadcastResult]:
        request = await _resolved(self._bridge, self._request(metadata, args, kwargs))
        answer = self._bridge.submit(self._bridge.answer(Services.on_broadcast, *request))
        return [_BroadcastResult(value) for value in (await asyncio.wrap_future(answer)).value()]

    def choose_replica(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(
            "A @checkpointable class cannot choose replicas.", fix="Use handle.remote()."
        )

    def shutdown(self) -> Any:
        return self._finished_future(None)

    def _finished_future(self, value: Any) -> Any:
        future: Any = concurrent.futures.Future() if self._threaded else asyncio.Future()
        future.set_result(value)
        return future

    def _request(self, metadata: Any, args: Any, kwargs: Any) -> list[Any]:
        """Return the arguments of `Services.on_handle`. Responses among them await `_resolved`."""

        def argument(value: Any) -> Any:
            return value if ray_patches.is_response(value) else _packed(self._bridge, value)

        app = self._handles.app_of(self._handle_id, self._deployment.app_name)
        return [
            (self._deployment.name, app, self._prefer_local),
            ray_patches.call_options(metadata),
            ray_context.request_state(),
            [argument(value) for value in args],
            {name: argument(value) for name, value in kwargs.items()},
        ]


def _packed(bridge: Bridge, value: Any) -> tuple[Any, ...]:
    packed = bridge.codec.pack(value)
    return packed.plain, *packed.parts()


async def _resolved(bridge: Bridge, request: list[Any]) -> list[Any]:
    """Wait for each DeploymentResponse that was passed as an argument, and use its result."""

    async def resolve(value: Any) -> Any:
        if type(value) is tuple:  # an ordinary argument, which `_packed` has pickled
            return value
        return await (await ray_patches.result_of(value)).as_argument()

    *head, args, kwargs = request
    args = [await resolve(value) for value in args]
    return [*head, args, {name: await resolve(value) for name, value in kwargs.items()}]


class _Result:
    """Replaces Serve's ReplicaResult: the pending result, or stream, of one handle call."""

    def __init__(self, bridge: Bridge, metadata: Any, request: list[Any]) -> None:
        self._bridge = bridge
        self._request_id = metadata.request_id
        self._streaming = metadata.is_streaming
        self._call: Call | None = None
        self._cancelled = False
        self._next: concurrent.futures.Future[Message] | None = bridge.submit(self._start(request))

    def get(self, timeout_s: float | None) -> Any:
        pending = self._pending()
        try:
            message = pending.result(timeout_s)
        except concurrent.futures.CancelledError:
            raise RequestCancelledError(self._request_id) from None
        except TimeoutError:
            if pending.done():
                raise
            raise GetTimeoutError("Get timed out: the response is not ready.") from None
        return self._take(message, StopIteration)

    async def get_async(self) -> Any:
        return self._take(await self._arrival(), StopAsyncIteration)

    def __next__(self) -> Any:
        return self.get(None)

    __anext__ = get_async

    async def as_argument(self) -> tuple[Any, ...]:
        """Return the result, still pickled, to be an argument of another handle call."""
        if self._streaming:
            raise RayServeException("A streaming response cannot be passed to another handle.")
        message = await self._arrival()
        if message.failed:
            message.value()
        return message.packed.plain, *message.packed.parts()

    def cancel(self) -> None:
        self._cancelled = True
        if self._next:
            self._next.cancel()
        self._bridge.loop.call_soon_threadsafe(self._cancel_call)

    def to_object_ref(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(
            "A @checkpointable class cannot hold ObjectRefs.", fix="Await the response."
        )

    to_object_ref_async = to_object_ref_gen = to_object_ref

    def __del__(self) -> None:
        if self._streaming and self._call:  # nobody can read the stream any more
            self._bridge.loop.call_soon_threadsafe(self._call.cancel)

    def _cancel_call(self) -> None:
        if self._call:
            self._call.cancel()

    async def _start(self, request: list[Any]) -> Message:
        self._call = self._bridge.open(Services.on_handle, *await _resolved(self._bridge, request))
        return await self._receive()

    async def _receive(self) -> Message:
        assert self._call is not None
        if self._cancelled:
            self._call.cancel()
            raise asyncio.CancelledError
        return await self._call.receive()

    def _pending(self) -> concurrent.futures.Future[Message]:
        """Return the future of the next message, and start receiving it if need be."""
        self._next = self._next or self._bridge.submit(self._receive())
        return self._next

    async def _arrival(self) -> Message:
        # If this reader is cancelled, the message must still arrive for the next reader.
        return await asyncio.shield(asyncio.wrap_future(self._pending()))

    def _take(self, message: Message, end: type[Exception]) -> Any:
        """Return a message's value. At the end of a stream, raise `end` instead."""
        if not message.last:
            self._next = None
        value = message.value()
        if message.last and self._streaming:
            raise end
        return value


class _BroadcastResult:
    """One replica's answer to a broadcast."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, timeout_s: float | None) -> Any:
        if isinstance(self._value, Exception):
            raise self._value
        return self._value

    async def get_async(self) -> Any:
        return self.get(None)
