"""DeploymentHandles in an engine. They are Serve's own, with a router that asks the shell."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import weakref
from typing import Any, NoReturn

from ray.exceptions import GetTimeoutError
from ray.serve.exceptions import RayServeException, RequestCancelledError

from ray_ckpt.errors import Unsupported
from ray_ckpt.rpc.link import Call, CallEnded, Message
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import Replica
from ray_ckpt.serve.internals import ray_context, ray_patches
from ray_ckpt.serve.services import Services

_children: contextvars.ContextVar[Children] = contextvars.ContextVar("children")


class Children(set["weakref.ref[_Result]"]):
    """Encloses a request. As in Serve, cancelling it cancels the requests that it made."""

    def __enter__(self) -> None:
        _children.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self and isinstance(error, asyncio.CancelledError | CallEnded):
            for reference in list(self):
                if child := reference():
                    child.cancel()


class Handles:
    """A handle to the replica's own application follows a copy into another application."""

    def __init__(self, bridge: Bridge, replica: Replica) -> None:
        self.bridge, self._replica = bridge, replica
        self.loading_arguments = False
        self._own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._own_ids: set[str] = set()  # `handle.options()` keeps the id
        self._made: dict[tuple[str, str | None], Any] = {}
        ray_patches.replace_routers(self._router, self._seen)

    def make(self, name: str, app: str) -> Any:
        # Serve fills in this very string when the user names no application.
        own = app is self._replica.context.app_name
        key = (name, None if own else app)
        if key not in self._made:
            self._made[key] = handle = ray_patches.new_handle(name, app)
            if own:
                self._own_ids.add(handle.handle_id)
                self._seen(handle)
        return self._made[key]

    def follow_replica(self) -> None:
        for handle in list(self._own.values()):
            ray_patches.move_handle(handle, self._replica.context.app_name)

    def app_of(self, handle_id: str, named: str) -> str:
        return str(self._replica.context.app_name) if handle_id in self._own_ids else named

    def _seen(self, handle: Any) -> None:
        if self.loading_arguments and handle.app_name == self._replica.context.app_name:
            self._own_ids.add(handle.handle_id)
        if handle.handle_id in self._own_ids:
            self._own[id(handle)] = handle

    def _router(self, handle_id: str, deployment_id: Any, handle_options: Any, **_: Any) -> Any:
        return _Router(self, handle_id, deployment_id, handle_options)


class _Router:
    def __init__(self, handles: Handles, handle_id: str, deployment: Any, options: Any) -> None:
        self._handles, self._handle_id, self._deployment = handles, handle_id, deployment
        self._prefer_local, self._threaded = ray_patches.router_options(options)
        self._bridge = handles.bridge
        self.event_loop = self._bridge.loop

    def running_replicas_populated(self) -> bool:
        return True

    def assign_request(self, metadata: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _Result(self._bridge, metadata, self._request(metadata, args, kwargs))
        if (children := _children.get(None)) is not None:
            children.add(weakref.ref(result, children.discard))
        return self._done(result)

    async def broadcast(self, metadata: Any, /, *args: Any, **kwargs: Any) -> list[_Known]:
        request = await _resolved(self._bridge, self._request(metadata, args, kwargs))
        answer = self._bridge.submit(self._bridge.answer(Services.on_broadcast, *request))
        return [_Known(value) for value in (await asyncio.wrap_future(answer)).value()]

    def choose_replica(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("A @checkpointable class cannot choose replicas. Use handle.remote().")

    def shutdown(self) -> Any:
        return self._done(None)

    def _done(self, value: Any) -> Any:
        future: Any = concurrent.futures.Future() if self._threaded else asyncio.Future()
        future.set_result(value)
        return future

    def _request(self, metadata: Any, args: Any, kwargs: Any) -> list[Any]:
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
    """Put results in place of the responses that were passed as arguments."""

    async def resolve(value: Any) -> Any:
        if type(value) is tuple:
            return value
        return await (await ray_patches.result_of(value)).as_argument()

    *head, args, kwargs = request
    args = [await resolve(value) for value in args]
    return [*head, args, {name: await resolve(value) for name, value in kwargs.items()}]


class _Result:
    """Serve's ReplicaResult."""

    def __init__(self, bridge: Bridge, metadata: Any, request: list[Any]) -> None:
        self._bridge, self._request_id = bridge, metadata.request_id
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
        raise Unsupported("A @checkpointable class cannot hold ObjectRefs. Await the response.")

    to_object_ref_async = to_object_ref_gen = to_object_ref

    def __del__(self) -> None:
        if self._streaming and self._call:  # nobody is left to read it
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
        self._next = self._next or self._bridge.submit(self._receive())
        return self._next

    async def _arrival(self) -> Message:
        # A reader that gives up must leave the answer for the next one.
        return await asyncio.shield(asyncio.wrap_future(self._pending()))

    def _take(self, message: Message, end: type[Exception]) -> Any:
        if not message.last:
            self._next = None
        value = message.value()
        if message.last and self._streaming:
            raise end
        return value


class _Known:
    """One replica's answer to a broadcast."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, timeout_s: float | None) -> Any:
        if isinstance(self._value, Exception):
            raise self._value
        return self._value

    async def get_async(self) -> Any:
        return self.get(None)
