"""Owns one server for the gateway, and ends with the gateway's connection."""

import logging
import os
import select
import socket
import sys
import threading
from contextlib import closing, suppress
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.gateway.launcher.servers import Servers
from ray_ckpt.gateway.spec import ServerSpec
from ray_ckpt.lifecycle import lookup, startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import Start
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.backend import Server, try_with_snapshots
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.sleep import Sleep

# The gateway has drained its requests, but the server may still be ending abandoned ones.
_DRAIN_SECONDS = 30


class Owner:
    """What the gateway calls. `configure` comes first."""

    def __init__(self) -> None:
        self.replica: Replica | None = None
        self.is_stopped = False

    def configure(self, spec: dict[str, Any], roots: dict[str, str]) -> None:
        progress = Progress(spec["name"])
        launcher.log_to(progress)
        self._servers = Servers(msgspec.convert(spec, ServerSpec), roots, progress)

    def start(self, is_guarded: bool, fds: Fds) -> dict[str, Any]:
        """`fds` are the socket to serve on, and a pipe that is told how the server ended."""
        listener, servers = socket.socket(fileno=os.dup(fds[0])), self._servers
        if servers.command:
            declined: list[CheckpointError] = []
            replica = try_with_snapshots(
                servers.command, lambda: self._start(servers.snapshotted(listener)), declined.append
            )
            why = str(declined[0]) if declined else 'the mode is "off"'
            replica = replica or self._start(servers.plain(listener, why))
        else:
            replica = self._start(servers.snapshotted(listener))
        if is_guarded and self._has_port and not replica.tree.private_network:
            raise Unsupported(
                f"without a private network, its port is open to those who lack RAY_CKPT_API_KEY. "
                f"It has none because {replica.info.reason}"
            )
        threading.Thread(target=_report_end, args=(replica, os.dup(fds[1])), daemon=True).start()
        return msgspec.structs.asdict(replica.info)

    def suspend(self, keep_context: bool) -> None:
        self._sleep.suspend(keep_context, _DRAIN_SECONDS)

    def resume(self) -> None:
        self._sleep.resume()

    def stop(self) -> None:
        """No request is left, so the server gets no time for its own shutdown, which is slow."""
        self.is_stopped = True
        if self.replica:
            self.replica.tree.close()

    def build(self) -> dict[str, Any]:
        self.replica = startup.start(self._servers.snapshotted(), self._servers.for_build())
        self.replica.wait_published()
        return msgspec.structs.asdict(self.replica.info)

    def explain(self) -> tuple[bool, str]:
        return startup.explain(self._servers.snapshotted(), self._servers.options)

    def locate(self) -> dict[str, str]:
        """The snapshot that a start would restore."""
        start = Start(self._servers.snapshotted(), self._servers.options)
        with closing(lookup.find(start, start.identify()).snapshot) as found:
            store = start.repository.location.url
            return {"store": store, "key": found.manifest.key, "id": found.manifest.id}

    def _start(self, server: Server) -> Replica:
        self._sleep, self._has_port = Sleep(server), isinstance(server, CommandServer)
        self.replica = self._sleep.replica = startup.start(server, self._servers.options)
        return self.replica


def _report_end(replica: Replica, pipe: int) -> None:
    status = replica.tree.wait(None) or 0
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    with suppress(OSError):
        os.write(pipe, how.encode())


def _end_with(gateway: socket.socket) -> None:
    """Also in the middle of a start. The supervisor ends when we do, and takes the server along."""
    hangup = select.poll()
    hangup.register(gateway, select.POLLRDHUP)
    hangup.poll()
    os._exit(1)


def main() -> None:
    gateway = socket.socket(fileno=int(sys.argv[1]))
    gateway.set_inheritable(False)
    threading.Thread(target=_end_with, args=(gateway,), daemon=True).start()
    owner, channel = Owner(), Channel(gateway)
    with suppress(EOFError, OSError):
        while not owner.is_stopped:
            calls.answer_next(channel, owner)
        if owner.replica:
            owner.replica.close()  # waits for the snapshot's upload
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()
