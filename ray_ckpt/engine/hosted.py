"""The owner's side of an engine that runs a Python class."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ray_ckpt.engine.link import Handler, Link
from ray_ckpt.engine.wire import Codec, Packed
from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied, NotCapturable, RestoreFailed
from ray_ckpt.snapshot.launch import Launch

if TYPE_CHECKING:
    from ray_ckpt.engine.info import CheckpointInfo
    from ray_ckpt.engine.tree import Tree

T = TypeVar("T")
_MAIN = "from ray_ckpt.engine.worker import main; main()"


class Connection:
    """The links to one tree. Its death fails every call, even if a child keeps a socket open."""

    def __init__(
        self, name: str, tree: Tree, sockets: list[socket.socket], workload: ClassWorkload
    ) -> None:
        self.tree = tree
        self.on_death: Callable[[str], None] | None = None
        self._name, self._sockets = name, sockets
        self._loop = asyncio.get_running_loop()
        self._exit_fd: int | None = os.dup(tree.exit_fd)
        self._loop.add_reader(self._exit_fd, self._exited)
        self.links = [
            Link(sock, workload.codec, workload.handlers, owner=True, on_end=self._ended)
            for sock in sockets
        ]

    def close(self, reason: str) -> None:
        self._unwatch()
        for link in self.links:
            link.close(reason)

    def _unwatch(self) -> None:
        if self._exit_fd is not None:
            self._loop.remove_reader(self._exit_fd)
            os.close(self._exit_fd)
            self._exit_fd = None

    def _exited(self) -> None:
        self._unwatch()
        for sock in self._sockets:
            sock.shutdown(socket.SHUT_RD)  # answers that have arrived are still read

    def _ended(self) -> None:
        status = self.tree.wait(1)
        if status is None:
            how = "closed its connection"
        elif status < 0:
            how = f"was killed by signal {-status}"
            how += " (out of memory?)" if status == -9 else ""
        else:
            how = f"exited with status {status}"
        reason = f"The engine of {self._name} {how}. Its own output may say why."
        if self.on_death:
            self.on_death(reason)
        self.close(reason)


class ClassWorkload(Workload):
    """The lifecycle's methods block, so they must be called from another thread than `loop`'s."""

    host = "ray_ckpt.engine.host:Host"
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
        self.codec = Codec()
        self.handlers: Mapping[str, Handler] = {}
        self.connection: Connection | None = None

    @property
    def link(self) -> Link:
        assert self.connection is not None
        return self.connection.links[0]

    def launch(self) -> Launch:
        return Launch(
            argv=[sys.executable, "-P", "-u", "-c", _MAIN],
            env=dict(os.environ),
            cwd=os.getcwd(),
            sys_path=self.sys_path(),
        )

    def sys_path(self) -> list[str]:
        return list(dict.fromkeys(os.path.abspath(entry) for entry in sys.path))

    def identity(self) -> dict[str, str]:
        from ray_ckpt.snapshot import identity

        if not isinstance(self.cls, str):
            return identity.describe(self.cls, self.args, self.kwargs)
        # The module's files are among the inputs that the engine records when it imports them.
        return {"class": self.cls, **self.describe_arguments()}

    def describe_arguments(self) -> dict[str, str]:
        from ray_ckpt.snapshot import identity

        parts = {}
        for name, value in [*enumerate(self.args), *self.kwargs.items()]:
            try:
                parts[f"argument {name}"] = identity.encode(value)
            except NotCapturable as error:
                raise NotCapturable(f"Argument {name} of {self.name}: {error}") from None
        return parts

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
        self.ask("initialize", *packed.parts(), ids)

    def warmup(self, tree: Tree) -> None:
        self.ask("warmup")

    def canary(self, tree: Tree) -> str:
        return str(self.ask("canary"))

    def quiesce(self, tree: Tree) -> None:
        self._hook(NotCapturable, "before_snapshot()", "before_snapshot")
        self.disconnect("The engine is being captured.")
        tree.main.call("ray_ckpt.engine.worker:disconnect")

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        self.connect(tree)
        self._hook(RestoreFailed, "after_restore()", "resume", info, self.class_ids())

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self.connect(tree)
        self.activated(self.ask("activate", info))

    def activated(self, report: Any) -> None:
        """Gets what the host answered to "activate"."""

    def connected(self) -> None:
        """Runs before any other call to a tree."""

    def connect(self, tree: Tree) -> None:
        if self.connection and self.connection.tree is tree and not self.link.lost:
            return
        self.disconnect("The engine was replaced.")
        ours, theirs = zip(*(socket.socketpair() for _ in range(self.sockets)), strict=True)

        async def attach() -> Connection:
            return Connection(self.name, tree, list(ours), self)

        try:
            sys_path = [tree.inside(entry) for entry in self.sys_path()]
            fds = [sock.fileno() for sock in theirs]
            tree.main.call(
                "ray_ckpt.engine.worker:connect", self.host, sys_path, fds=fds, timeout=None
            )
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

    def ask(self, target: str, *args: Any, timeout: float | None = None) -> Any:
        return self.wait(self.link.answer(self.link.request(target, *args)), timeout).value()

    def wait(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def _hook(self, failure: type[CheckpointError], hook: str, target: str, *args: Any) -> None:
        try:
            self.ask(target, *args)
        except (EngineDied, NotCapturable):
            raise
        except Exception as error:
            raise failure(f"{self.name}.{hook} raised {error!r}.") from error
