"""Starts a server whose clients come through a proxy of ours: the gateway, or a Serve replica."""

import math
from contextlib import closing

import msgspec

from ray_ckpt.errors import ConfigError, NotCapturable, Unsupported
from ray_ckpt.sandbox.client import Sandbox
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.plan import loopback_ports
from ray_ckpt.workloads.server.spec import NO_TLS
from ray_ckpt.workloads.server.starter import Starter

_ADDRESS_VARIABLES = ("hf_endpoint", "http_proxy", "https_proxy", "all_proxy")


class ProxiedStarter(Starter):
    """The proxy must stay alive, so the plain server runs as its child, like any command."""

    def workload(self) -> Server:
        server = super().workload()
        if self.backend:
            if server.tls:
                raise ConfigError(NO_TLS, fix="Take it out of the --config file.")
            server.host = listen.LOOPBACK
        return server

    def plain_workload(self, backend: Backend, why: str) -> Server:
        """Return the plain server on a loopback port. `why` says why it has no snapshot."""
        port = listen.free_port()
        flags = [*self.spec.words, "--host", listen.LOOPBACK, "--port", str(port)]
        spec = msgspec.structs.replace(
            self.spec,
            kind="command",
            words=backend.plain_command(flags),
            port=port,
            ready="/health",
            timeout=math.inf,
            warmup=None,
        )

        class PlainServer(CommandServer):
            def identity(self) -> dict[str, str]:
                raise NotCapturable(why)

            def launch(self) -> Launch:
                return with_host_ports(super().launch())

        server = PlainServer(spec, self.progress, self.roots)
        server.name = backend.name
        return server


def with_host_ports(launch: Launch) -> Launch:
    """Let a private network reach a hub mirror or an HTTP proxy on the host's loopback."""
    addresses = [value for name, value in launch.env.items() if name.lower() in _ADDRESS_VARIABLES]
    return msgspec.structs.replace(launch, host_ports=loopback_ports(addresses))


def private_reaches_outside() -> bool:
    """Try a private network, since pasta can be installed and still fail on this node."""
    try:
        with closing(Sandbox(isolated=True, private_network=True)) as sandbox:
            return sandbox.network_problem() is None
    except Unsupported:
        return False
