"""What a kind of server, such as SGLang, supplies to the launcher and to the Serve deployment."""

import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.lifecycle.start import translated
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.workloads.server.command import Command
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.progress import Progress

T = TypeVar("T")


class Server(Workload):
    """One launch of a server that can be snapshotted."""

    can_suspend = True

    # As the flags ask. The owner may change `host`, and then sets `sockets`.
    host: str
    port: int
    tls: dict[str, str]  # the arguments of tls.context, if any
    sockets: list[socket.socket]  # bound and not yet listening. Without any, it never serves
    serving: Tree | None = None  # set from the first request on, when a signal must drain it

    def signal(self, number: int) -> None:
        if self.serving:
            self.serving.signal(number)

    @abstractmethod
    def drain(self, tree: Tree, timeout: float | None) -> int:
        """Make new requests wait, and let the others finish.

        Returns how many have not finished in time. `proceed` must follow in any case.
        """

    @abstractmethod
    def proceed(self, tree: Tree) -> None:
        """Undo `drain`."""

    def hold(self, tree: Tree, keep_cache: bool) -> None:
        """Stop all use of the GPU, and empty the KV cache unless `keep_cache` is true."""

    def unhold(self, tree: Tree) -> None:
        """Undo `hold`. It may be called without one."""


class Backend(ABC):
    name: str
    program: str  # our launcher
    help: str  # of our launcher's own flags
    example_flags: str

    @abstractmethod
    def require_installed(self) -> None: ...

    @abstractmethod
    def plain_command(self, flags: list[str]) -> list[str]:
        """The server's own launcher with these flags, from the installation that we snapshot."""

    @abstractmethod
    def prepare(self, command: Command, progress: Progress, roots: dict[str, str]) -> Server:
        """Raises WrongFlags or Declined if only the server's own launcher can run this."""


def try_with_snapshots(
    command: Command, start: Callable[[], T], on_decline: Callable[[CheckpointError], None]
) -> T | None:
    """What `start` returns, or None if the server's own launcher must run instead.

    Any of our steps may be the cause of a failure, so the plain server gets its turn after all but
    a mistake in the launcher's own settings. `start` must return as soon as the server serves.
    """
    if command.options.mode == "off":
        return None
    try:
        return start()
    except Exception as error:
        is_mistake = isinstance(error, ConfigError) and not isinstance(error, WrongFlags)
        if is_mistake or command.needs_snapshot:
            raise
        on_decline(translated(error, Declined))
        return None


def fresh_sys_path() -> list[str]:
    """That of a new `python -P`. A script, or Ray, puts folders of its own in front of ours."""
    library = os.path.dirname(os.__file__)
    first = sys.path.index(library) if library in sys.path else 0
    return [*filter(None, os.environ.get("PYTHONPATH", "").split(":")), *sys.path[first:]]
