"""The interfaces that a kind of server, such as SGLang, implements for every front end."""

import os
import socket
import sys
from abc import ABC, abstractmethod

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import Kind, ServerSpec


class Server(Workload):
    """One launch of a server that can be snapshotted."""

    can_suspend = True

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
    """An installed server whose processes we hook: SGLang or vLLM."""

    kind: Kind
    name: str  # the server's name in messages
    program: str  # the name of our launcher for it
    main_module: str  # the module that has the main function of the server's own command

    @abstractmethod
    def require_installed(self) -> None: ...

    def plain_command(self, flags: list[str]) -> list[str]:
        """Return the command that runs the server's own launcher, from the same installation."""
        code = (
            f"import sys; from {self.main_module} import main; sys.argv[0] = {self.kind!r}; main()"
        )
        return [sys.executable, "-P", "-c", code, "serve", *flags]

    @abstractmethod
    def prepare(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> Server:
        """Raises WrongFlags or Declined if only the server's own launcher can run this."""


def fresh_sys_path() -> list[str]:
    """Return the sys.path of a new `python -P`, without the folders that a script or Ray added."""
    library = os.path.dirname(os.__file__)
    first = sys.path.index(library) if library in sys.path else 0
    return [*filter(None, os.environ.get("PYTHONPATH", "").split(":")), *sys.path[first:]]
