"""Starts one model's server on the socket that the gateway has bound for it."""

import socket

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.workloads.command.public import PublicPort
from ray_ckpt.workloads.command.relay import Relay
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.proxied import ProxiedStarter, private_reaches_outside


class GatewayStarter(ProxiedStarter):
    _listener: socket.socket | None = None  # a build has none

    def serve(self, listener: socket.socket, is_guarded: bool) -> Replica:
        """Start the server on `listener`. `is_guarded` says that the gateway has an API key."""
        self._listener = listener
        self._is_guarded = is_guarded
        return self.start()

    def build(self) -> Replica:
        """Capture a snapshot, even if the model's own mode never captures."""
        options = msgspec.structs.replace(self.spec.options, mode="auto", publishing=True)
        return self.run(self.workload(), options)

    def workload(self) -> Server:
        server = super().workload()
        if not self.backend:
            # `ray-ckpt ls` shows this, since the command's own name may be only "python".
            server.application = self.spec.name
        return server

    def connect(self, server: Server) -> None:
        if not isinstance(server, CommandServer):
            server.sockets = [self._listener] if self._listener else []
        elif self._listener:
            server.public = _GatewaySocket(self._listener)

    def start_plain(self, backend: Backend, failure: CheckpointError | None) -> Replica:
        """Run the plain server in a private network, so that only the gateway can reach its port.

        If that network cannot reach the outside, the server could not download its model. It then
        gets the host's network instead, unless the gateway has an API key to enforce.
        """
        options = self.spec.options
        if not (self._is_guarded or private_reaches_outside()):
            options = msgspec.structs.replace(options, network="host")
        return self.run(self.plain_workload(backend, str(failure or 'the mode is "off"')), options)


class _GatewaySocket(PublicPort):
    """Relays from the gateway's socket to the command, in place of a public port."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self.relay = None

    def leave_to_command(self) -> None:
        pass

    def open(self, tree: Tree, upstream: Upstream) -> list[str]:
        self.relay = Relay([self._listener], upstream, tree)
        return ["the gateway's socket"]
