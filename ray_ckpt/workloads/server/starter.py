"""Starts the server that a `ServerSpec` describes, and falls back to the plain server.

The plain server is SGLang or vLLM under its own launcher, without our hooks or a snapshot. Every
front end starts its server here. A subclass only decides how clients reach it.
"""

from abc import ABC, abstractmethod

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

_BACKENDS = {"sglang": "sglang_ext.launcher:SGLangBackend", "vllm": "vllm_ext.launcher:VLLMBackend"}


class Starter(ABC):
    server: Server  # the one that was started last

    def __init__(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> None:
        self.spec = spec
        self.progress = progress
        self.roots = roots
        self.backend: Backend | None = None  # a command has none
        if spec.kind in _BACKENDS:
            backend: Backend = calls.find(_BACKENDS[spec.kind])()
            backend.require_installed()
            self.backend = backend

    def workload(self) -> Server:
        """Raises WrongFlags or Declined if only the plain server can run with these flags."""
        if self.backend:
            return self.backend.prepare(self.spec, self.progress, self.roots)
        from ray_ckpt.workloads.command.workload import CommandServer

        return CommandServer(self.spec, self.progress, self.roots)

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
        self.server = server
        self.connect(server)
        return startup.start(server, options)

    @abstractmethod
    def connect(self, server: Server) -> None:
        """Give a server that is about to start the sockets on which clients will reach it."""

    @abstractmethod
    def start_plain(self, backend: Backend, failure: CheckpointError | None) -> Replica:
        """Run the plain server, after this failure of ours, or because the mode is off."""
