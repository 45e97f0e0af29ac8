"""The owner's connection to the object in an engine."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable

from ray_ckpt.lifecycle.agent_client import describe_exit
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.rpc.codec import Codec
from ray_ckpt.rpc.link import Link


class Connection:
    """The links to one engine. If the engine exits, every call fails.

    That is so even if a child of the engine still has one of the sockets open.
    """

    def __init__(
        self, name: str, tree: Tree, sockets: list[socket.socket], codec: Codec, services: object
    ) -> None:
        self.tree = tree
        self.on_death: Callable[[str], None] | None = None
        self._name = name
        self._sockets = sockets
        self._loop = asyncio.get_running_loop()
        self._exit_fd: int | None = os.dup(tree.exit_fd)
        self._loop.add_reader(self._exit_fd, self._exited)
        self.links = [
            Link(sock, codec, services, owner=True, on_end=self._ended) for sock in sockets
        ]

    def close(self, reason: str) -> None:
        self._unwatch()
        for link in self.links:
            link.close(reason)

    def _unwatch(self) -> None:
        if self._exit_fd is not None:
            self._loop.remove_reader(self._exit_fd)
            os.close(self._exit_fd)
            self._exit_fd = None

    def _exited(self) -> None:
        self._unwatch()
        for sock in self._sockets:
            sock.shutdown(socket.SHUT_RD)  # answers that have arrived are still read

    def _ended(self) -> None:
        status = self.tree.wait(1)
        how = "closed its connection" if status is None else describe_exit(status)
        if status == -signal.SIGKILL:
            how += " (out of memory?)"
        reason = f"The engine of {self._name} {how}. Its own output may say why."
        if self.on_death:
            self.on_death(reason)
        self.close(reason)
