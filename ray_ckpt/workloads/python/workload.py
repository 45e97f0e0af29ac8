"""The owner's side of an engine that runs a Python class."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied, NotCapturable, RestoreFailed
from ray_ckpt.inputs.key import identity
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.rpc.calls import Fds, Unimported, name_of
from ray_ckpt.rpc.codec import Codec, Packed
from ray_ckpt.rpc.link import Args, Link, Method
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.python.connection import Connection

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.workloads.python.inside import main
    from ray_ckpt.workloads.python.inside.runner import Runner as Runner
else:
    main = Unimported("ray_ckpt.workloads.python.inside.main")
    Runner = Unimported("ray_ckpt.workloads.python.inside.runner").Runner

T = TypeVar("T")
_MAIN = f"from {main.main.__module__} import main; main()"


class ClassWorkload(Workload):
    """The lifecycle's methods block, so they must be called from another thread than `loop`'s."""

    can_suspend = True
    runner: type[Runner] = Runner
    sockets = 1

    def __init__(
        self,
        cls: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.name = cls.rpartition(":")[2] if isinstance(cls, str) else cls.__name__
        self.cls, self.args, self.kwargs, self.loop = cls, args, kwargs, loop
        self.env: Mapping[str, str] = {}  # variables in addition to the owner's
        self.codec = Codec()
        self.services: object = None  # receives the engine's calls
        self.connection: Connection | None = None

    @property
    def link(self) -> Link:
        assert self.connection is not None
        return self.connection.links[0]

    def launch(self) -> Launch:
        return Launch(
            argv=[sys.executable, "-P", "-u", "-c", _MAIN],
            # vLLM would fork its engine process, which the driver then cannot restore.
            env={"VLLM_WORKER_MULTIPROC_METHOD": "spawn", **os.environ, **self.env},
            cwd=os.getcwd(),
            sys_path=self.sys_path(),
        )

    def sys_path(self) -> list[str]:
        return list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path))

    def identity(self) -> dict[str, str]:
        if not isinstance(self.cls, str):
            return identity.describe(self.cls, self.args, self.kwargs)
        # The module's files are among the inputs that the engine records when it imports them.
        return {"class": self.cls, **identity.describe_arguments(None, self.args, self.kwargs)}

    def definition(self) -> tuple[Packed, dict[str, str]]:
        try:
            return self.codec.define((self.cls, self.args, self.kwargs))
        except Exception as error:
            raise ConfigError(
                f"{self.name} or its arguments cannot be sent to the engine: {error}. "
                "Make such objects in __init__, or define the class in an importable module."
            ) from error

    def class_ids(self) -> dict[str, str]:
        return self.definition()[1]

    def initialize(self, tree: Tree) -> None:
        packed, ids = self.definition()
        self.connect(tree)
        self.ask(Runner.on_initialize, *packed.parts(), ids)

    def warmup(self, tree: Tree) -> None:
        self.ask(Runner.on_warmup)

    def canary(self, tree: Tree) -> str:
        return self.ask(Runner.on_canary)

    def quiesce(self, tree: Tree) -> None:
        with self._running_hook("before_snapshot()", NotCapturable):
            self.ask(Runner.on_before_snapshot)
        self.disconnect("The engine is being captured.")
        tree.main.call(main.disconnect)

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        self.connect(tree)
        ids = self.class_ids()
        with self._running_hook("after_restore()", RestoreFailed):
            self.ask(Runner.on_resume, info, ids)

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self.connect(tree)
        self.ask(Runner.on_activate, info)

    def connected(self) -> None:
        """A hook for subclasses, which runs after `connect` and before any other call."""

    def connect(self, tree: Tree) -> None:
        if self.connection and self.connection.tree is tree and not self.link.lost:
            return
        self.disconnect("The engine was replaced.")
        ours, theirs = zip(*(socket.socketpair() for _ in range(self.sockets)), strict=True)

        async def attach() -> Connection:
            return Connection(self.name, tree, list(ours), self.codec, self.services)

        try:
            sys_path = [tree.inside(entry) for entry in self.sys_path()]
            fds = Fds(sock.fileno() for sock in theirs)
            tree.main.call(main.connect, name_of(self.runner), sys_path, fds, timeout=None)
            self.connection = self.wait(attach())
        except BaseException:
            for sock in ours:
                sock.close()
            raise
        finally:
            for sock in theirs:
                sock.close()
        self.connected()

    def disconnect(self, reason: str) -> None:
        async def close(connection: Connection) -> None:
            connection.close(reason)

        if self.connection:
            self.wait(close(self.connection))

    def ask(self, method: Method[*Args, T], *args: *Args, timeout: float | None = None) -> T:
        """Call the runner. The reply is unpickled on this thread, since that may import."""
        result: T = self.wait(self.link.answer(self.link.request(method, *args)), timeout).value()
        return result

    def wait(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    @contextmanager
    def _running_hook(self, hook: str, failure: type[CheckpointError]) -> Iterator[None]:
        try:
            yield
        except (EngineDied, NotCapturable):
            raise
        except Exception as error:
            raise failure(f"{self.name}.{hook} raised {error!r}.") from error
