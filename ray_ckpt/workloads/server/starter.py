"""Starts the server that a `ServerSpec` describes, and falls back to the plain server.

The plain server is SGLang or vLLM under its own launcher, without our hooks or a snapshot. Every
front end starts its server here. A subclass only decides how clients reach it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import translated
from ray_ckpt.rpc import calls
from ray_ckpt.settings import Options
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec

# The class of each kind of server. Only the one that is needed gets imported.
_SERVER_CLASSES = {
    "sglang": "sglang_ext.workload:SGLangServer",
    "vllm": "vllm_ext.workload:VLLMServer",
    "command": "ray_ckpt.workloads.command.workload:CommandServer",
}


class Starter(ABC):
    server: Server  # the one that was started last

    def __init__(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> None:
        self.spec = spec
        self.progress = progress
        self.roots = roots
        server_class = calls.find(_SERVER_CLASSES[spec.kind])
        self._new_server: Callable[[ServerSpec, Progress, dict[str, str]], Server] = server_class
        self.backend: Backend | None = server_class.backend
        if self.backend:
            self.backend.locate()

    def workload(self) -> Server:
        """Raises WrongFlags or Declined if only the plain server can run with these flags."""
        return self._new_server(self.spec, self.progress, self.roots)

    def start(self) -> Replica:
        """Return as soon as the server serves, or as soon as a build job has its snapshot.

        Any of our own steps may be why SGLang or vLLM fails to start. So the plain server is tried
        after every failure, unless our own settings are wrong or the mode demands a snapshot.
        """
        options = self.spec.options
        mode = options.effective_mode
        if self.backend and mode == "off":
            return self.start_plain(self.backend, None)
        try:
            return self.run(self.workload(), options)
        except Exception as error:
            is_mistake = isinstance(error, ConfigError) and not isinstance(error, WrongFlags)
            if not self.backend or is_mistake or options.publishing or mode == "require":
                raise
            failure = translated(error, Declined)
        return self.start_plain(self.backend, failure)

    def run(self, server: Server, options: Options) -> Replica:
        """Start this workload, with no fallback."""
        if options.publishing and (reason := server.why_no_snapshot):
            raise reason.restated(f"Cannot snapshot {server.name}: {reason.problem}")
        self.server = server
        self.connect(server)
        return startup.start(server, options)

    @abstractmethod
    def connect(self, server: Server) -> None:
        """Give a server that is about to start the sockets on which clients will reach it."""

    @abstractmethod
    def start_plain(self, backend: Backend, failure: CheckpointError | None) -> Replica:
        """Run the plain server, after this failure of ours, or because the mode is off."""
