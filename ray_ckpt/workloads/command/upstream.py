"""Connects to the port that a command listens on, which may be in its private network."""

import socket
import threading
from contextlib import suppress

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.sandbox.client import Supervisor
from ray_ckpt.sandbox.supervisor.ingress import REMOTE_CLIENT

# The address to connect to, if the command listens on all addresses.
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BATCH = 32  # how many sockets one call to the supervisor makes


class Upstream:
    def __init__(self, tree: Tree, hosts: list[str], port: int) -> None:
        """`hosts` are the addresses that the command has bound."""
        self._tree = tree
        self.hosts = hosts
        self.port = port
        host = min(hosts, key=lambda it: (":" in it, it != "0.0.0.0"))
        self.host = _LOOPBACK_FOR.get(host, host)
        self._family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._spare: list[socket.socket] = []
        self._lock = threading.Lock()
        self._has_remote_address = False
        self.client_ports: set[int] = set()  # the local ports that `connect` has used

    @classmethod
    def discover(cls, tree: Tree, hosts: list[str], port: int) -> "Upstream":
        """/proc does not say whether a socket on "::" accepts IPv4 too, so this tries it."""
        if "::" in hosts and "0.0.0.0" not in hosts and "127.0.0.1" not in hosts:
            both = cls(tree, [*hosts, "0.0.0.0"], port)
            with suppress(OSError):
                both.connect(5).close()
                return both
            both.close()
        return cls(tree, hosts, port)

    @classmethod
    def load(cls, tree: Tree, port: int) -> "Upstream":
        with open(f"{tree.sandbox.folder}/hosts") as file:
            return cls(tree, file.read().split(), port)

    def save(self) -> None:
        """Writes the addresses to the sandbox's folder, so that they are in the snapshot."""
        with open(f"{self._tree.sandbox.folder}/hosts", "w") as file:
            file.write(" ".join(self.hosts))

    def new_socket(self, for_remote_client: bool = False) -> socket.socket:
        """An unconnected socket that can reach `host`. Raises EngineDied once the command ends.

        Servers may trust connections from loopback. So in a private IPv4 network, a socket that
        relays for a client on another machine gets the source address REMOTE_CLIENT instead.
        """
        sandbox = self._tree.sandbox
        if not sandbox.private_network:
            return socket.socket(self._family)
        with self._lock:
            if not self._spare:
                fds = sandbox.call(Supervisor.new_sockets, int(self._family), _BATCH)
                self._spare = [socket.socket(self._family, socket.SOCK_STREAM, 0, f) for f in fds]
            sock = self._spare.pop()
        if for_remote_client and self._family == socket.AF_INET:
            if not self._has_remote_address:
                sandbox.call(Supervisor.add_remote_client_address)
                self._has_remote_address = True
            sock.setsockopt(socket.IPPROTO_IP, 24, 1)  # IP_BIND_ADDRESS_NO_PORT
            sock.bind((REMOTE_CLIENT, 0))
        return sock

    def connect(self, timeout: float) -> socket.socket:
        sock = self.new_socket()
        try:
            sock.settimeout(timeout)
            sock.connect((self.host, self.port))
        except BaseException:
            sock.close()
            raise
        self.client_ports.add(sock.getsockname()[1])
        return sock

    def close(self) -> None:
        with self._lock:
            while self._spare:
                self._spare.pop().close()
