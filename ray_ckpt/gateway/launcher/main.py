"""The process that owns one server for the gateway. It exits when the gateway disconnects."""

import logging
import os
import select
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.gateway.launcher.servers import GatewayStarter
from ray_ckpt.lifecycle import lookup, startup
from ray_ckpt.lifecycle.agent_client import describe_exit
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import Start
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server.control import SleepCalls
from ray_ckpt.workloads.server.progress import Progress, log_to
from ray_ckpt.workloads.server.sleep import ServerSleeper
from ray_ckpt.workloads.server.spec import ServerSpec

log = logging.getLogger("ray_ckpt")


class _SharedProgress(Progress):
    """Logs as usual, and also keeps a transfer's latest report in a file, as its first line."""

    def __init__(self, program: str, fd: int) -> None:
        super().__init__(program)
        self._fd = fd

    def show_transfer(self, report: str | None) -> bool:
        os.pwrite(self._fd, f"{report or ''}\n".encode(errors="replace"), 0)
        return False


class Owner(SleepCalls):
    """The methods that the gateway calls in this process. It calls `configure` first."""

    def __init__(self) -> None:
        self.replica: Replica | None = None
        self.is_stopped = False
        self._has_started = False

    def configure(self, spec: dict[str, Any], roots: dict[str, str], report: Fds) -> None:
        """`report` is a file in which the gateway looks for the progress of a transfer."""
        progress = _SharedProgress(spec["name"], os.dup(report[0]))
        log_to(progress)
        self._spec = msgspec.convert(spec, ServerSpec)
        self._starter = GatewayStarter(self._spec, progress, roots)

    def start(self, is_guarded: bool, fds: Fds) -> dict[str, Any]:
        """`fds` are the socket to serve on, and a pipe that is told how the server ended."""
        replica = self._starter.serve(socket.socket(fileno=os.dup(fds[0])), is_guarded)
        self._server = self._starter.server
        self.sleeper = sleeper = ServerSleeper(self._server)
        self.replica = sleeper.replica = replica
        self._has_started = True
        has_port = isinstance(self._server, CommandServer)
        if is_guarded and has_port and not replica.tree.private_network:
            raise Unsupported(
                "without a private network, its port is open to those who lack the gateway's keys. "
                f"It has none because {replica.info.reason}"
            )
        threading.Thread(target=_report_end, args=(replica, os.dup(fds[1])), daemon=True).start()
        return msgspec.structs.asdict(replica.info)

    def stop(self) -> None:
        """Called once no request is left. Only a command gets time to shut down.

        SGLang and vLLM are killed, since they have nothing to save and are slow to exit.
        """
        self.is_stopped = True
        if self.replica:
            try:
                if self._has_started and self._spec.kind == "command":
                    self._terminate(self.replica)
            finally:
                self.replica.tree.close()

    def build(self) -> dict[str, Any]:
        self.replica = self._starter.build()
        self.replica.wait_published()
        return msgspec.structs.asdict(self.replica.info)

    def explain(self) -> tuple[bool, str]:
        return startup.explain(self._starter.workload(), self._spec.options)

    def locate(self) -> dict[str, str]:
        """Return the store, lookup key and id of the snapshot that a start would restore."""
        start = Start(self._starter.workload(), self._spec.options)
        with closing(lookup.find(start, start.identify()).snapshot) as found:
            store = start.repository.location.url
            return {"store": store, "key": found.manifest.key, "id": found.manifest.id}

    def _terminate(self, replica: Replica) -> None:
        """Send SIGTERM, and wait until the command has ended or its time is up."""
        seconds = self._spec.stop_timeout
        if not seconds or replica.tree.poll() is not None:
            return
        try:
            self.wake()  # what it wants to save may be in GPU memory
        except CheckpointError as error:
            log.warning("It gets SIGTERM while it is off the GPU, since it cannot wake: %s", error)
        self._server.signal(signal.SIGTERM)
        if replica.tree.wait(seconds) is None:
            log.warning(
                "It is killed, since it did not end within %g s of SIGTERM. If it needs longer, "
                "raise its stop_timeout.",
                seconds,
            )


def _report_end(replica: Replica, pipe: int) -> None:
    how = describe_exit(replica.tree.wait(None) or 0)
    with suppress(OSError):
        os.write(pipe, how.encode())


def _end_with(gateway: socket.socket) -> None:
    """Exit when the gateway disconnects, even during a start. The supervisor ends the server."""
    hangup = select.poll()
    hangup.register(gateway, select.POLLRDHUP)
    hangup.poll()
    os._exit(1)


def main() -> None:
    gateway = socket.socket(fileno=int(sys.argv[1]))
    gateway.set_inheritable(False)
    # systemd sends SIGTERM to every process at once. The gateway drains first, and then stops us.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_with, args=(gateway,), daemon=True).start()
    owner = Owner()
    channel = Channel(gateway)
    with suppress(EOFError, OSError):
        while not owner.is_stopped:
            calls.answer_next(channel, owner)
        if owner.replica:
            owner.replica.close()  # waits for the snapshot's upload
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()
