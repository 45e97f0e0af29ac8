"""The address at which clients reach the command. It is reserved before the start."""

import socket
from contextlib import suppress

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.workloads.command.relay import Relay
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.listen import CannotBind

_CHOOSE_FREE_PORT = "Give --listen a free HOST:PORT."
_SHARED_PORT = (
    "The command has no private network here, and has taken that port. Make the command "
    "listen on the address in --listen, or give --listen another port."
)


class PublicPort:
    def __init__(self, address: tuple[str, int] | None, own_port: int) -> None:
        """Without an `address`, reserve the command's own port on all of this host's addresses.

        `open` later narrows that to the addresses on which the command listens.
        """
        self._host, port = address or ("", own_port)
        self._sockets = listen.bind(self._host, port, _CHOOSE_FREE_PORT)
        self._port = self._sockets[0].getsockname()[1]
        self._own_port = own_port
        self.relay: Relay | None = None

    def leave_to_command(self) -> None:
        """Release the port if the command is about to bind the same one in the host's network."""
        if self._port == self._own_port:
            self.close()

    def open(self, tree: Tree, upstream: Upstream) -> list[str]:
        """Begin to accept connections. Returns the addresses, for the log."""
        hosts = [self._host] if self._host else upstream.hosts
        if not tree.private_network and self._port == self._own_port:
            if not self._is_covered_by(upstream.hosts):
                self._sockets = listen.bind(hosts[0], self._port, _SHARED_PORT)
        elif not self._host:
            self.close()
            for host in list(filter(_is_local, hosts)) or hosts:
                self._sockets += listen.bind(host, self._port, _CHOOSE_FREE_PORT)
        if self._sockets:
            hosts = [sock.getsockname()[0] for sock in self._sockets]
            self.relay = Relay(self._sockets, upstream, tree)
            self._sockets = []
        return [
            f"[{host}]:{self._port}" if ":" in host else f"{host}:{self._port}" for host in hosts
        ]

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _is_covered_by(self, bound: list[str]) -> bool:
        """Whether the addresses that the command has bound include the public one."""
        if not self._host:
            return True
        wanted = {str(found[4][0]) for found in socket.getaddrinfo(self._host, None)}
        return any(
            host in bound or ("::" if ":" in host else "0.0.0.0") in bound for host in wanted
        )


def _is_local(host: str) -> bool:
    """Whether the host has this address. A private network has ::1 even if the host has not."""
    with suppress(CannotBind):
        listen.bind(host, 0)[0].close()
        return True
    return False
