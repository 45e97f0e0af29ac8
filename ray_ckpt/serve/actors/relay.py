"""Starts an actor's engine, and passes the actor's calls on to it."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from contextlib import suppress
from typing import Any

import ray

from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.rpc.codec import Unopened
from ray_ckpt.rpc.link import Message
from ray_ckpt.serve import undecorated
from ray_ckpt.serve.actors.sharing import Sharing
from ray_ckpt.serve.actors.workload import ActorWorkload, DataWorkload
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.inside.actor_runner import ActorRunner, Exited, Stopped
from ray_ckpt.serve.inside.worker import NeedsRay
from ray_ckpt.serve.internals import ray_actors, ray_names, ray_worker
from ray_ckpt.workloads.python.engine import Engine, Stream
from ray_ckpt.workloads.python.loop_thread import LoopThread

logger = logging.getLogger("ray_ckpt")


def start(
    blueprint: Blueprint, args: Any, kwargs: Any, shell: object, *, for_data: bool
) -> Relay | None:
    """Start an engine that lives as long as `shell`. Return None if the class cannot have one."""
    _log_to_stderr()
    obstacle = _obstacle(blueprint)
    if not obstacle:
        try:
            relay = _start(DataWorkload if for_data else ActorWorkload, blueprint, args, kwargs)
        except NeedsRay as error:
            obstacle = error
        else:
            weakref.finalize(shell, relay.close).atexit = False  # an Engine closes itself at exit
            return relay
    undecorated.report(blueprint.name, undecorated.reason_unless_required(blueprint, obstacle))
    return None


def _obstacle(blueprint: Blueprint) -> CheckpointError | None:
    if blueprint.obstacle:
        return Unsupported(blueprint.obstacle)
    if not ray_worker.in_replica():
        return Unsupported("it does not run in a Ray actor")
    if ray_actors.has_setup_hook():
        return Unsupported("an engine would lack what the worker_process_setup_hook has done")
    return ray_names.missing(ray_names.OF_CORE)


def _start(kind: type[ActorWorkload], blueprint: Blueprint, args: Any, kwargs: Any) -> Relay:
    loop = LoopThread()
    workload = kind(blueprint, args, kwargs, loop.loop)
    try:
        workload.codec.pack((args, kwargs))  # raises NeedsRay before an engine is started
        replica = startup.start(workload, blueprint.options)
    except BaseException:
        workload.turn.end()
        workload.disconnect("The engine did not start.")
        loop.stop()
        raise

    def end_turn() -> None:
        with suppress(CheckpointError):  # the replica logs that its upload failed
            replica.wait_published()
        workload.turn.end()

    threading.Thread(target=end_turn, daemon=True).start()
    return Relay(workload, replica, loop)


def _log_to_stderr() -> None:
    """Ray shows a worker's standard error in the driver's output."""
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


class Relay(Engine):
    """An Engine whose calls run in the lane of the calling thread; see inside/lanes.py."""

    def __init__(self, workload: ActorWorkload, replica: Replica, loop: LoopThread) -> None:
        super().__init__(workload, replica, loop)
        self._lane = workload.lane
        self._opens_results = isinstance(workload, DataWorkload)
        self._sharing = Sharing(replica.tree, self._link)

    def forward(self, method: Any, args: Any, kwargs: Any) -> Any:
        """Return a method's result, which may be a generator of either kind."""
        stream = self._stream(method, args, kwargs)
        message = self._wait(stream.receive())
        if message.last:
            return self._value(message)
        items = self._async_items(stream) if message.value() else self._items(stream)
        # A generator that is dropped before its first item does not run its `finally`.
        weakref.finalize(items, self._cancel, stream).atexit = False
        return items

    async def forward_async(self, method: Any, args: Any, kwargs: Any) -> Any:
        stream = self._stream(method, args, kwargs)
        try:
            return self._value(await self._wait_async(stream.receive()))
        except asyncio.CancelledError:
            self._cancel(stream)
            raise

    def close(self) -> None:
        # The garbage collector may call this on the loop's own thread, which cannot wait for it.
        # The engine is then closed when the process exits.
        if asyncio._get_running_loop() is not self._loop.loop:
            super().close()

    def _died(self, reason: str) -> None:
        if not self._closed:
            logger.error("%s Ending this actor, so that Ray can restart it.", reason)
            os._exit(1)

    def _stream(self, method: Any, args: Any, kwargs: Any) -> Stream:
        request = self._link.request(ActorRunner.on_method, self._lane(), method, args, kwargs)
        return Stream(self, self._sharing.stage(request))

    def _cancel(self, stream: Stream) -> None:
        self._loop.submit(stream.cancel())

    async def _wait_async(self, coroutine: Coroutine[Any, Any, Message]) -> Message:
        return await asyncio.wrap_future(self._submit(coroutine))

    def _items(self, stream: Stream) -> Generator[Any, None, None]:
        try:
            while not (message := self._wait(stream.ask(self._lane()))).last:
                yield self._value(message)
            self._value(message)
        finally:
            self._cancel(stream)

    async def _async_items(self, stream: Stream) -> AsyncGenerator[Any, None]:
        try:
            while not (message := await self._wait_async(stream.ask(self._lane()))).last:
                yield self._value(message)
            self._value(message)
        finally:
            self._cancel(stream)

    def _value(self, message: Message) -> Any:
        """Return what a method returned or yielded, or raise what it raised."""
        packed = message.packed
        if not (message.failed or packed.plain or self._opens_results):
            return _Result(b"".join(packed.chunks), packed.buffers)
        try:
            return message.value()
        except Stopped as stopped:
            error = stopped.__cause__ or StopIteration()
        except Exited as exited:
            if not exited.args:
                ray.actor.exit_actor()  # type: ignore[no-untyped-call]
            error = SystemExit(*exited.args)
        raise error


class _Result(Unopened):
    """A result that stays pickled, so that the worker need not import its modules, such as torch.

    It is loaded only if Ray takes it apart, for `num_returns`.
    """

    @functools.cached_property
    def _loaded(self) -> Any:
        return self.load()

    def __len__(self) -> int:
        return len(self._loaded)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loaded

    def __getitem__(self, index: int) -> Any:
        return self._loaded[index]

    def __bool__(self) -> bool:
        return True
