"""`Engine`: an object of your class, in a process that starts from a snapshot."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import logging
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ray_ckpt.engine import lifecycle
from ray_ckpt.engine.hosted import ClassWorkload
from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied
from ray_ckpt.settings import Location, Mode, Network, Options

if TYPE_CHECKING:
    from ray_ckpt.engine.info import CheckpointInfo
    from ray_ckpt.engine.link import Call, Message
    from ray_ckpt.engine.replica import Replica
    from ray_ckpt.engine.wire import Packed

T = TypeVar("T")
_FINISH_SECONDS = 20


class Engine:
    """Make one with `Engine.start`. Any number of threads and event loops may call it at once."""

    def __init__(self, workload: ClassWorkload, replica: Replica, loop: _Loop) -> None:
        self._workload, self._replica, self._loop = workload, replica, loop
        self._link = workload.link
        self._changing = threading.Lock()  # suspend, resume and close take turns
        self._paused = self._suspended = self._closed = False
        atexit.register(self.close)

    @classmethod
    def start(
        cls,
        target: type | str,
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        store: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        depends_on: Location | Iterable[Location] = (),
        network: Network = "host",
        mode: Mode | None = None,
    ) -> Engine:
        """Restore `target(*args, **kwargs)` from a snapshot, or else make it and capture one.

        `target` is a class, or "module:Class", which spares this process the module's imports.
        """
        options = Options.parse(
            store=store,
            storage_options=storage_options,
            version=version,
            depends_on=depends_on,
            network=network,
            mode=mode,
        )
        target = _checked(target, args, kwargs)
        loop = _Loop()
        workload = ClassWorkload(target, tuple(args), dict(kwargs or {}), loop.loop)
        try:
            return cls(workload, lifecycle.start(workload, options), loop)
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
        return self._wait(self._answer(self._link.request("call", method, args, kwargs))).value()

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """The same as a coroutine. Cancelling it cancels an async method."""
        request = self._link.request("call", method, args, kwargs)
        return (await asyncio.wrap_future(self._submit(self._answer(request)))).value()

    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """Iterate over a generator method. Closing the iterator stops the generator."""
        stream = _Stream(self, self._link.request("stream", method, args, kwargs))
        try:
            while not (message := self._wait(stream.receive())).last:
                yield message.value()
            message.value()
        finally:
            self._loop.submit(stream.cancel())

    async def astream(self, method: str, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """The same for `async for`."""
        stream = _Stream(self, self._link.request("stream", method, args, kwargs))
        try:
            while not (message := await asyncio.wrap_future(self._submit(stream.receive()))).last:
                yield message.value()
            message.value()
        finally:
            self._loop.submit(stream.cancel())

    def suspend(self, timeout: float | None = 60) -> None:
        """Wait for running calls, then give the GPU back. Calls fail until `resume`."""
        with self._changing:
            self._check_open()
            if self._suspended:
                return
            self._paused = True
            try:
                self._drain(timeout)
                self._replica.suspend()
                self._suspended = True
            finally:
                self._paused = self._suspended

    def resume(self) -> None:
        """Take the GPU again. If that fails for lack of room, it may be tried again."""
        with self._changing:
            self._check_open()
            if self._suspended:
                self._replica.resume()
                self._paused = self._suspended = False

    def close(self) -> None:
        """Run `__del__`, end the engine, and wait for a pending upload. Running calls fail."""
        if self._loop.pid != os.getpid():
            return
        with self._changing:
            if self._closed:
                return
            self._closed = True
            atexit.unregister(self.close)
            try:
                if not self._suspended:  # it might use the GPU, and would wait for ever
                    self._finish()
            finally:
                self._workload.disconnect(self._closed_text())
                self._loop.stop()
                self._replica.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else "suspended" if self._suspended else self.info.origin
        return f"<Engine of {self._workload.name}, {state}>"

    def _finish(self) -> None:
        try:
            self._workload.ask("finish", timeout=_FINISH_SECONDS)
        except EngineDied:
            pass
        except Exception as error:
            logging.getLogger("ray_ckpt").warning(
                "%s.__del__ did not finish: %r", self._workload.name, error
            )

    def _drain(self, timeout: float | None) -> None:
        try:
            self._workload.ask("drain", timeout=timeout)
        except TimeoutError:
            raise CheckpointError(
                f"Cannot suspend {self._workload.name}: a call or a stream is still running after "
                f"{timeout} s. Finish or close it, or pass a longer timeout. It goes on serving."
            ) from None

    def _closed_text(self) -> str:
        return f"The engine of {self._workload.name} is closed."

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDied(self._closed_text())

    def _open(self, request: Packed) -> Call:
        self._check_open()
        if self._paused:
            raise CheckpointError(f"{self._workload.name} is suspended. Call resume() first.")
        return self._link.open(request)

    async def _answer(self, request: Packed) -> Message:
        with self._open(request) as call:
            return await call.receive()

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if future := self._loop.submit(coroutine):
            return future
        if self._loop.pid != os.getpid():
            raise CheckpointError("An Engine cannot be used after fork. Start one in this process.")
        raise EngineDied(self._closed_text())

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C


class _Stream:
    """Opened on the loop by its first read, so that an interrupted reader leaves no call open."""

    def __init__(self, engine: Engine, request: Packed) -> None:
        self._engine, self._request = engine, request
        self._call: Call | None = None

    async def receive(self) -> Message:
        self._call = self._call or self._engine._open(self._request)
        return await self._call.receive()

    async def cancel(self) -> None:
        if self._call:
            self._call.cancel()


class _Loop:
    """An event loop on a thread of its own, which finishes what it has accepted."""

    def __init__(self) -> None:
        self.loop, self.pid = asyncio.new_event_loop(), os.getpid()
        self._lock = threading.RLock()  # the garbage collector may close a stream at any point
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="ray-ckpt-engine", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T] | None:
        if self.pid == os.getpid():
            with self._lock:
                if not self._stopped:
                    return asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        coroutine.close()
        return None

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._finish())
        self.loop.close()

    async def _finish(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)


def _checked(target: Any, args: object, kwargs: object) -> Any:
    if isinstance(target, str):
        module, _, name = target.partition(":")
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise ConfigError(f"{target!r} does not name a class. Write it as 'module:Class'.")
    elif not isinstance(target, type):
        raise ConfigError(
            f"Engine.start takes a class or 'module:Class', not a {type(target).__name__}. "
            "Pass the class itself, and its arguments in args= and kwargs=."
        )
    if not isinstance(args, tuple | list):
        raise ConfigError(
            f"args must be a tuple, not a {type(args).__name__}. For one, write args=(value,)."
        )
    if not isinstance(kwargs, Mapping | None) or not all(isinstance(k, str) for k in kwargs or ()):
        raise ConfigError("kwargs must be a dict of argument names and values.")
    # A @checkpointable class stands for the class that it wraps.
    return getattr(type(target), "unwrap", lambda same: same)(target)
