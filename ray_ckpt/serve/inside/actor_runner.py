"""Runs a class in the engine the way that a Ray actor, or a worker of Ray Data, would."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import socket
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any, NoReturn

from ray_ckpt.errors import NotCapturable
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.codec import Packed
from ray_ckpt.rpc.link import Call
from ray_ckpt.rpc.shared_memory import ENGINES_OUTBOX, SharedMemory
from ray_ckpt.serve.inside import reporting, worker
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.lanes import Lane, Lanes, on_loop
from ray_ckpt.serve.internals import ray_actors, ray_classes
from ray_ckpt.serve.services import Services
from ray_ckpt.workloads.python.inside.runner import Runner, is_generator
from ray_ckpt.workloads.python.inside.thread_pool import ThreadPool

# What the owner describes at each start. These are inputs if initialisation reads them. If it reads
# anything else from the runtime context, the engine cannot be captured.
FACTS = (
    *worker.GETTERS,
    *("get_job_id", "get_actor_name", "get_placement_group_id", "get_assigned_resources"),
    *("namespace", "was_current_actor_reconstructed"),
)
# Only the thread that runs a task in the Ray worker knows these.
_OF_THE_TASK = ("get", "task_id", "get_task_id", "get_task_name", "get_task_function_name")
_FIX = "Do this in the caller or in an actor without the decorator, and pass on the values."

_memory = SharedMemory(ENGINES_OUTBOX)


class Stopped(Exception):
    """Carries a StopIteration as its cause, since a coroutine cannot pass one on."""


class Exited(Exception):
    """The user's code called `sys.exit` with this argument, or `exit_actor` if there is none."""


class _ExitActor(SystemExit):
    """What `ray.actor.exit_actor` raises in an engine."""


def map_region(number: int, offset: int, size: int, fds: Fds) -> None:
    """Map memory that the owner shares. The owner calls this only once no capture can follow."""
    _memory.map(number, fds[0], offset, size)


class ActorRunner(Runner):
    """The owner calls the `on_*` methods. See serve/actors/.

    The runner's own event loop only passes messages. The user's code runs in lanes.
    """

    def __init__(self, threads: ThreadPool) -> None:
        super().__init__(threads, ray_classes.codec(), worker.new_loop())
        self._lanes = Lanes(threads)
        self._home: Lane = (False, 0)  # where `__init__` and the hooks run
        self._bridge = Bridge(self.codec)
        reads = worker.Reads(is_watched=lambda _: True)
        self._worker = worker.Worker(self._bridge, reads, _FIX, (*_OF_THE_TASK, "is_canceled"))
        self._metrics = reporting.Metrics(self._bridge, None)
        ray_actors.replace_exit_actor(_exit_actor)

    async def attach(self, sockets: list[socket.socket]) -> None:
        await super().attach(sockets)
        await self._bridge.attach(sockets[1])

    async def detach(self) -> None:
        await super().detach()
        await self._bridge.attach(None)

    async def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = await self._lanes.run(self._home, functools.partial(function, *args, **kwargs))
        return await self._lanes.run_async(0, result) if inspect.iscoroutine(result) else result

    async def construct(self, cls: Any, args: Any, kwargs: Any) -> None:
        if not self._home[0]:
            await self.run(asyncio.set_event_loop, self._lanes.first_loop)
        # Ray too makes an actor's object without its arguments, and then calls `__init__`.
        instance = await self.run(cls.__new__, cls)
        await self.run(instance.__init__, *args, **kwargs)
        self.instance = instance

    async def destruct(self) -> None:
        try:
            await super().destruct()
        finally:
            await self._bridge.flush()

    async def on_home(self, _: Call, home: Lane) -> None:
        self._home = home

    async def on_initialize(self, _: Call, data: bytes, buffers: Any, ids: dict[str, str]) -> None:
        with self._raising_refusal():
            await super().on_initialize(_, data, buffers, ids)

    async def on_warmup(self, call: Call) -> None:
        with self._raising_refusal():
            await super().on_warmup(call)

    async def on_before_snapshot(self, call: Call) -> None:
        if unknown := sorted(self._worker.reads.read.difference(FACTS)):
            raise NotCapturable(
                f"{type(self.instance).__name__} asks Ray for `{unknown[0]}` while it starts, so "
                "every copy would have this actor's answer.",
                fix="Ask for it in after_restore(), or pass it as an argument.",
            )
        await super().on_before_snapshot(call)

    async def on_activate(self, call: Call, info: CheckpointInfo) -> None:
        await super().on_activate(call, info)
        self._metrics.start_sending()
        assert self._link is not None
        self._link.share(_memory)

    async def on_method(self, call: Call, lane: Lane, method: Any, args: Any, kwargs: Any) -> Any:
        """Run the method with this name, or a function that takes the object.

        If the result is a generator, send whether it is async. Each lane that the owner then sends
        is answered with one item, so the generator runs exactly as far as Ray has read.
        """

        def invoke() -> Any:
            if isinstance(method, str):
                return getattr(self.instance, method)(*args, **kwargs)
            return method(self.instance, *args, **kwargs)

        def run() -> Any:
            with _carrying_exits():
                result = invoke()
                is_pending = is_generator(result) or (lane[0] and inspect.iscoroutine(result))
                return result if is_pending else self._pack(result)

        async def run_async() -> Any:
            result = run()
            with _carrying_exits():
                return self._pack(await result) if inspect.iscoroutine(result) else result

        lanes = self._lanes
        result = await (lanes.run_async(lane[1], run_async()) if lane[0] else lanes.run(lane, run))
        if isinstance(result, AsyncGenerator):
            lane = await _exchange(call, True)
            return await lanes.run_async(lane[1], self._send_async_items(call, result))
        if isinstance(result, Generator):
            return await self._send_sync_items(call, lane, result)
        return result

    async def _send_sync_items(self, call: Call, lane: Lane, items: Any) -> None:
        def advance() -> Packed | None:
            with _carrying_exits():
                for item in items:
                    return self._pack(item)
            return None

        try:
            lane = await _exchange(call, False)
            while packed := await self._lanes.run(lane, advance):
                lane = await _exchange(call, packed)
        finally:
            if inspect.getgeneratorstate(items) != inspect.GEN_CLOSED:
                await self._lanes.run(lane, items.close)

    async def _send_async_items(self, call: Call, items: AsyncGenerator[Any, Any]) -> None:
        """One task runs the whole generator, since a timeout or a context may span a yield."""
        with _carrying_exits():
            async with contextlib.aclosing(items):
                async for item in items:
                    await on_loop(self.loop, _exchange(call, self._pack(item)))

    def _pack(self, result: Any) -> Packed:
        """Call this in the lane, before another call can change the state that a result is of."""
        return _memory.stage(self.codec.pack(result), writable_too=True)

    @contextlib.contextmanager
    def _raising_refusal(self) -> Iterator[None]:
        """Fail if the user's code has tried to use Ray, even if it caught the error."""
        try:
            yield
        finally:
            if self._worker.refusal:
                raise self._worker.refusal


class DataRunner(ActorRunner):
    """Runs a class for Ray Data, whose batches need its types and its ways to pickle them."""

    async def construct(self, cls: Any, args: Any, kwargs: Any) -> None:
        # This import takes seconds. Here it is part of the snapshot, and not of the first batch.
        await self.run(ray_actors.prepare_ray_data, self._data_context)
        await self.run(asyncio.set_event_loop, self._lanes.first_loop)
        self.instance = await self.run(cls, *args, **kwargs)

    def _data_context(self) -> Any:
        """Replaces `DataContext.get_current`. The user's code gets the context of its job."""
        if ray_actors.is_of_ray_data(str(sys._getframe(1).f_globals.get("__name__"))):
            return ray_actors.default_data_context()
        self._worker.reads.note_read("DataContext")
        return self._bridge.call(Services.on_runtime, "data_context", ())


async def _exchange(call: Call, item: Any) -> Lane:
    """Send an item, and return the lane from which the owner asks for the next."""
    await call.send(item)
    lane: Lane = (await call.receive()).value()
    return lane


class _carrying_exits(contextlib.AbstractContextManager[None]):
    """Wraps the two exceptions that would not reach the owner as themselves."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _ExitActor):
            raise Exited from None
        if isinstance(error, SystemExit):
            raise Exited(error.code) from None
        if isinstance(error, StopIteration):
            raise Stopped from error


def _exit_actor() -> NoReturn:
    raise _ExitActor
