"""Makes the workload that a file of models describes."""

import math
import socket

import msgspec

from ray_ckpt.errors import ConfigError, NotCapturable
from ray_ckpt.gateway.spec import ServerSpec
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.rpc import calls
from ray_ckpt.settings import Options
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.command.public import PublicPort
from ray_ckpt.workloads.command.relay import Relay
from ray_ckpt.workloads.command.spec import Spec
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server import listen, plain_network
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.command import Command
from ray_ckpt.workloads.server.progress import Progress

_BACKENDS = {"sglang": "sglang_ext.launcher:SGLangBackend", "vllm": "vllm_ext.launcher:VLLMBackend"}


class Servers:
    def __init__(self, spec: ServerSpec, roots: dict[str, str], progress: Progress) -> None:
        self._spec, self._roots, self._progress = spec, roots, progress
        self.options = spec.options
        self.command: Command | None = None  # of SGLang or vLLM
        if spec.kind == "command":
            return
        self._backend: Backend = calls.find(_BACKENDS[spec.kind])()
        self._backend.require_installed()
        command = Command.parse(spec.words)
        flags, ours = command.options, spec.options
        self.options = msgspec.structs.replace(
            ours,
            store=flags.store or ours.store,
            mode=ours.mode or flags.mode,
            version=flags.version or ours.version,
            ignore=tuple(sorted({*flags.ignore, *ours.ignore})),
        )
        self.command = msgspec.structs.replace(command, options=self.options)

    def snapshotted(self, listener: socket.socket | None = None) -> Server:
        """Raises WrongFlags or Declined if only `plain` can run it."""
        if not self.command:
            it = self._spec
            spec = Spec.parse(it.words, it.port, it.ready, it.warmup, it.timeout)
            command = self._command(CommandServer, spec, listener)
            command.application = it.name  # for `ray-ckpt ls`, where its name may be only "python"
            return command
        server = self._backend.prepare(self.command, self._progress, self._roots)
        if server.tls:
            raise ConfigError("Behind the gateway, take TLS out of the --config file.")
        server.host, server.sockets = listen.LOOPBACK, [listener] if listener else []
        return server

    def plain(self, listener: socket.socket, why: str) -> Server:
        """SGLang's or vLLM's own launcher, still in a private network."""
        assert self.command is not None

        class Plain(CommandServer):
            def identity(self) -> dict[str, str]:
                raise NotCapturable(why)

            def launch(self) -> Launch:
                return plain_network.with_host_ports(super().launch())

        port = listen.free_port()
        flags = [*self.command.flags, "--host", listen.LOOPBACK, "--port", str(port)]
        argv = self._backend.plain_command(flags)
        spec = Spec(argv=argv, port=port, ready="/health", timeout=math.inf)
        server = self._command(Plain, spec, listener)
        server.name = self._backend.name
        return server

    def for_build(self) -> Options:
        return msgspec.structs.replace(self.options, mode="auto", publishing=True)

    def _command(
        self, kind: type[CommandServer], spec: Spec, listener: socket.socket | None
    ) -> CommandServer:
        server = kind(spec, self._progress, roots=self._roots, ignore=self.options.ignore)
        server.public = _GatewaySocket(listener) if listener else None
        return server


class _GatewaySocket(PublicPort):
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self.relay = listener, None

    def leave_to_command(self) -> None:
        pass

    def open(self, tree: Tree, upstream: Upstream) -> list[str]:
        self.relay = Relay([self._listener], upstream, tree)
        return ["the gateway's socket"]
