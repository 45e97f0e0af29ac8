"""`Server` is one launch of any server. `Backend` describes the installed SGLang or vLLM."""

import importlib.util
import os
import socket
import sys
from abc import abstractmethod
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.errors import ConfigError, NotCapturable
from ray_ckpt.inputs.own_code import code_digest
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.node import kernel
from ray_ckpt.workloads.server.spec import Kind

if TYPE_CHECKING:
    from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder


class Server(Workload):
    """One launch of a server that can be snapshotted."""

    can_suspend = True
    can_pause_generation = False  # whether `pause_gpu_work` can stop requests between two tokens
    ranks = 1
    backend: "Backend | None" = None  # a command has none
    why_no_snapshot: NotCapturable | None = None  # set if it is known before the start

    # The address that the flags ask for. A front end may change `host`, and then sets `sockets`.
    host: str
    port: int
    tls: dict[str, str]  # the arguments of tls.context, if the flags ask for TLS
    sockets: list[socket.socket]  # bound and not yet listening. Without any, it never serves
    serving: Tree | None = None  # set once it accepts requests, which a signal must then drain

    def signal(self, number: int) -> None:
        if self.serving:
            self.serving.signal(number)

    @abstractmethod
    def pause_requests(self, tree: Tree, timeout: float | None) -> int:
        """Make new requests wait, and let the others finish.

        Returns how many have not finished in time. `unpause_requests` must follow in any case.
        """

    @abstractmethod
    def unpause_requests(self, tree: Tree) -> None:
        """Undo `pause_requests`."""

    def pause_gpu_work(self, tree: Tree, sleep: "SleepOrder | None") -> None:
        """Stop all use of the GPU. A capture gives no `sleep`, which empties the KV cache."""

    def unpause_gpu_work(self, tree: Tree) -> None:
        """Undo `pause_gpu_work`. It may be called when nothing is paused."""


class Backend(msgspec.Struct, frozen=True, kw_only=True):
    """The installed SGLang or vLLM. Nothing here imports it, since that takes seconds."""

    kind: Kind  # also the name of its package, and of our extra that installs it
    name: str  # the server's name in messages
    main_module: str  # the module that has the main function of the server's own command
    versions: str  # the server's versions that are known to work

    @property
    def program(self) -> str:
        """The name of our launcher for this server."""
        return f"{self.kind}-fast-launch"

    def locate(self) -> str:
        """Return the folder of the server's package, or raise an error if it is not installed."""
        spec = importlib.util.find_spec(self.kind)
        if spec is None or spec.origin is None:
            raise ConfigError(
                f"{self.name} is not installed for {sys.executable}.",
                fix=f"Run: pip install 'ray-ckpt[{self.kind}]'",
            )
        return os.path.dirname(spec.origin)

    def version(self) -> str:
        for line in kernel.read(os.path.join(self.locate(), "_version.py")).splitlines():
            if line.startswith("__version__ ="):
                return line.rpartition("=")[2].strip(" '\"")
        return "of unknown version"

    def launcher_code(self) -> str:
        """Return a digest of our own package for this server, such as sglang_ext."""
        return code_digest(sys.modules[f"{self.kind}_ext"].__path__[0])

    def plain_command(self, flags: list[str]) -> list[str]:
        """Return the command that runs the server's own launcher, from the same installation."""
        code = (
            f"import sys; from {self.main_module} import main; sys.argv[0] = {self.kind!r}; main()"
        )
        return [sys.executable, "-P", "-c", code, "serve", *flags]


def fresh_sys_path() -> list[str]:
    """Return the sys.path of a new `python -P`, without the folders that a script or Ray added."""
    library = os.path.dirname(os.__file__)
    first = sys.path.index(library) if library in sys.path else 0
    return [*filter(None, os.environ.get("PYTHONPATH", "").split(":")), *sys.path[first:]]
