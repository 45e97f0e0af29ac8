"""The address at which clients reach the command. It is reserved before the start."""

import socket
from contextlib import suppress

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.workloads.command.relay import Relay
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.listen import CannotBind

_ANY = ("0.0.0.0", "::")


class PublicPort:
    def __init__(self, address: tuple[str, int] | None, own_port: int) -> None:
        """Without an `address`, it is the command's own, whose host is not known yet."""
        self._host, port = address or ("", own_port)
        self._sockets = _bind(self._host, port)
        self._port, self._own_port = self._sockets[0].getsockname()[1], own_port
        self.relay: Relay | None = None

    def leave_to_command(self) -> None:
        """The command is about to bind its port in the host's network."""
        if self._port == self._own_port:
            self.close()

    def open(self, tree: Tree, upstream: Upstream) -> list[str]:
        """Begin to accept. Returns the addresses, for the log."""
        hosts = [self._host] if self._host else upstream.hosts
        if not tree.private_network and self._port == self._own_port:
            if not self._is_covered_by(upstream.hosts):
                self._sockets = _bind(hosts[0], self._port, _SHARED_PORT)
        elif not self._host:
            self.close()
            for host in list(filter(_is_local, hosts)) or hosts:
                self._sockets += _bind(host, self._port)
        if self._sockets:
            hosts = [sock.getsockname()[0] for sock in self._sockets]
            self.relay, self._sockets = Relay(self._sockets, upstream, tree), []
        return [
            f"[{host}]:{self._port}" if ":" in host else f"{host}:{self._port}" for host in hosts
        ]

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _is_covered_by(self, bound: list[str]) -> bool:
        if not self._host:
            return True
        wanted = {str(found[4][0]) for found in socket.getaddrinfo(self._host, None)}
        return any(host in bound or _ANY[":" in host] in bound for host in wanted)


_SHARED_PORT = (
    "The command has no private network here, and has taken that port. Have it bind this address "
    "itself, or give --listen another port."
)


def _bind(
    host: str, port: int, fix: str = "Give --listen a free HOST:PORT."
) -> list[socket.socket]:
    try:
        return listen.bind(host, port)
    except CannotBind as error:
        cause = str(error).partition(". ")[0].replace("on :", "on port ")
        raise CannotBind(f"{cause}. {fix}") from None


def _is_local(host: str) -> bool:
    """A private network has ::1 even where the host's does not."""
    with suppress(CannotBind):
        listen.bind(host, 0)[0].close()
        return True
    return False
