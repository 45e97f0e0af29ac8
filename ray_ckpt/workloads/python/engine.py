"""`Engine`: an object of your class, in a process that starts from a snapshot."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import logging
import os
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied
from ray_ckpt.gpu.sleep_plan import ASLEEP, STANDBY, SleepPlan
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.sleep import Sleeper
from ray_ckpt.settings import OptionKeywords, Options
from ray_ckpt.workloads.python.loop_thread import LoopThread
from ray_ckpt.workloads.python.workload import ClassWorkload, Runner

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.lifecycle.replica import Replica
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.rpc.codec import Packed
    from ray_ckpt.rpc.link import Call, Message

T = TypeVar("T")
_FINISH_SECONDS = 20  # for `__del__`
_REMINDER_SECONDS = 10  # until the log says that a call is waiting for `resume`


class Engine:
    """Make one with `Engine.start`. Any number of threads and event loops may call it at once."""

    def __init__(self, workload: ClassWorkload, replica: Replica, loop: LoopThread) -> None:
        self._workload = workload
        self._replica = replica
        self._loop = loop
        self._link = workload.link
        self._sleeper = _EngineSleeper(self)
        self._closed = False
        self._may_call = asyncio.Event()  # used on the loop. Calls wait for it during a sleep
        self._may_call.set()
        self._ended: str | None = None
        assert workload.connection is not None
        workload.connection.on_death = self._died
        atexit.register(self.close)

    @classmethod
    def start(
        cls,
        target: type | str,
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Engine:
        """Restore `target(*args, **kwargs)` from a snapshot, or else make it and capture one.

        `target` is a class, or "module:Class", which spares this process the module's imports.
        """
        parsed = Options.parse(**options)
        return cls._start(checked_target(target, args, kwargs), args, kwargs, parsed, {})

    @classmethod
    def _start(
        cls,
        target: type | str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        options: Options,
        env: Mapping[str, str],
    ) -> Engine:
        loop = LoopThread()
        workload = ClassWorkload(target, tuple(args), dict(kwargs or {}), loop.loop)
        workload.env = env
        try:
            return cls(workload, startup.start(workload, options), loop)
        except BaseException:
            workload.disconnect("The engine did not start.")
            loop.stop()
            raise

    @property
    def info(self) -> CheckpointInfo:
        """How this engine started."""
        return self._replica.info

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method, sync or async, and return its result or raise its exception."""
        return self._wait(
            self._answer(self._link.request(Runner.on_call, method, args, kwargs))
        ).value()

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """The same as a coroutine. Cancelling it cancels an async method."""
        request = self._link.request(Runner.on_call, method, args, kwargs)
        return (await asyncio.wrap_future(self._submit(self._answer(request)))).value()

    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """Iterate over a generator method. Closing the iterator stops the generator."""
        stream = Stream(self, self._link.request(Runner.on_stream, method, args, kwargs))
        try:
            while not (message := self._wait(stream.receive())).last:
                yield message.value()
            message.value()
        finally:
            self._loop.submit(stream.cancel())

    async def astream(self, method: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """The same for `async for`."""
        stream = Stream(self, self._link.request(Runner.on_stream, method, args, kwargs))
        try:
            while not (message := await asyncio.wrap_future(self._submit(stream.receive()))).last:
                yield message.value()
            message.value()
        finally:
            self._loop.submit(stream.cancel())

    def suspend(self, timeout: float | None = 60, *, keep_context: bool = False) -> None:
        """Wait for running calls, then give the GPU back. New calls wait until `resume`.

        `keep_context` leaves the CUDA context on the GPU, which makes both steps quicker.
        Ranks that the driver must not checkpoint keep their contexts in any case.
        """
        self._sleeper.sleep(STANDBY if keep_context else ASLEEP, timeout)

    def resume(self) -> None:
        """Take the GPU again. If that fails, nothing is lost and it may be tried again."""
        self._sleeper.wake()

    def close(self) -> None:
        """Run `__del__`, end the engine, and wait for a pending upload. Running calls fail."""
        if self._loop.pid != os.getpid():
            return
        with self._sleeper.changing:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self.close)
            self._allow_calls()  # so that waiting calls find it closed, and fail
            try:
                if not self._sleeper.is_sleeping:  # a `__del__` that uses the GPU would hang
                    self._finish()
            finally:
                self._workload.disconnect(self._closed_text())
                self._loop.stop()
                self._replica.close()
                self._sleeper.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "suspended" if self._sleeper.is_sleeping else self.info.origin
        return f"<Engine of {self._workload.name}, {'closed' if self._closed else state}>"

    def _finish(self) -> None:
        try:
            self._workload.ask(Runner.on_finish, timeout=_FINISH_SECONDS)
        except EngineDied:
            pass
        except Exception as error:
            logging.getLogger("ray_ckpt").warning(
                "%s.__del__ did not finish: %r", self._workload.name, error
            )

    def _closed_text(self) -> str:
        return f"The engine of {self._workload.name} is closed."

    def _why_ended(self) -> str | None:
        """Say that the engine was closed, or how it died. None while it runs."""
        return self._closed_text() if self._closed else self._ended

    def _check_open(self) -> None:
        if reason := self._why_ended():
            raise EngineDied(reason)

    def _allow_calls(self) -> None:
        self._loop.loop.call_soon_threadsafe(self._may_call.set)

    def _died(self, reason: str) -> None:
        self._ended = reason
        self._may_call.set()

    async def _open(self, request: Packed) -> Call:
        if not self._may_call.is_set():
            reminder = self._loop.loop.call_later(_REMINDER_SECONDS, self._remind)
            try:
                while not self._may_call.is_set():
                    await self._may_call.wait()
            finally:
                reminder.cancel()
        self._check_open()
        return self._link.open(request)

    def _remind(self) -> None:
        logging.getLogger("ray_ckpt").warning(
            "A call is waiting for resume(), since %s is suspended.", self._workload.name
        )

    async def _answer(self, request: Packed) -> Message:
        with await self._open(request) as call:
            return await call.receive()

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if future := self._loop.submit(coroutine):
            return future
        if self._loop.pid != os.getpid():
            raise CheckpointError(
                "An Engine cannot be used after fork.", fix="Start one in this process."
            )
        raise EngineDied(self._closed_text())

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # stops the call if Ctrl-C has interrupted the wait


class _EngineSleeper(Sleeper):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine._workload.name)
        self._engine = engine

    def _running(self) -> Replica:
        self._engine._check_open()
        return self._engine._replica

    def _pause(self, tree: Tree, plan: SleepPlan, timeout: float | None) -> None:
        engine = self._engine
        engine._loop.loop.call_soon_threadsafe(engine._may_call.clear)
        try:
            engine._workload.ask(Runner.on_drain, timeout=timeout)
        except TimeoutError:
            raise CheckpointError(
                f"Cannot suspend {self.name}: a call or a stream is still running after "
                f"{timeout} s.",
                fix="Finish or close it, or pass a longer timeout. It goes on serving.",
            ) from None

    def _unpause(self, tree: Tree) -> None:
        self._engine._allow_calls()


class Stream:
    """A call of a generator method.

    Its first read opens the call, on the loop, so an interrupted reader leaves no call open.
    """

    def __init__(self, engine: Engine, request: Packed) -> None:
        self._engine = engine
        self._request = request
        self._call: Call | None = None

    async def receive(self) -> Message:
        self._call = self._call or await self._engine._open(self._request)
        return await self._call.receive()

    async def ask(self, item: Any) -> Message:
        """Send an item on the open call, and return the next message."""
        assert self._call is not None
        await self._call.send(item)
        return await self._call.receive()

    async def cancel(self) -> None:
        if self._call:
            self._call.cancel()


def checked_target(target: Any, args: object, kwargs: object) -> Any:
    if isinstance(target, str):
        module, _, name = target.partition(":")
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise ConfigError(
                f"{target!r} does not name a class.", fix="Write it as 'module:Class'."
            )
    elif not isinstance(target, type):
        raise ConfigError(
            f"Engine.start takes a class or 'module:Class', not a {type(target).__name__}.",
            fix="Pass the class itself, and its arguments in args= and kwargs=.",
        )
    if not isinstance(args, tuple | list):
        raise ConfigError(
            f"args must be a tuple, not a {type(args).__name__}.",
            fix="For one, write args=(value,).",
        )
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise ConfigError("kwargs must be a dict of argument names and values.")
    # A @checkpointable class stands for the class that it wraps.
    return getattr(type(target), "unwrap", lambda same: same)(target)
