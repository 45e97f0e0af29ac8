"""The owner's handle on a supervisor and the processes under it."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ray_ckpt.errors import EngineDied, Unsupported
from ray_ckpt.node import libc, private, process_settings
from ray_ckpt.node.programs import find_program
from ray_ckpt.rpc import calls, helper_process
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel, close_all
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.sandbox.output import Listener, Output
from ray_ckpt.sandbox.supervisor.children import descendants
from ray_ckpt.snapshot.launch import RUN_DIR

if TYPE_CHECKING:
    from ray_ckpt.sandbox.supervisor.main import Supervisor as Supervisor
    from ray_ckpt.sandbox.supervisor.messages import Config
else:
    Supervisor = calls.Unimported("ray_ckpt.sandbox.supervisor.main").Supervisor

_PRIVILEGE_FIX = (
    "Run as root or as a user with passwordless sudo; a container also needs the settings in "
    "docs/containers.md."
)


class Sandbox:
    """Starts a supervisor, without waiting for it. Only an `isolated` one needs privileges."""

    def __init__(
        self,
        *,
        isolated: bool,
        private_network: bool = False,
        roots: Mapping[str, str] | None = None,
        host_ports: Sequence[int] = (),
        temporary: str = "/tmp",
        listener: Listener | None = None,
    ) -> None:
        self.isolated = isolated
        self.private_network = isolated and private_network
        # The run folder, as the engine sees it.
        self.run_dir = RUN_DIR if isolated else private.new_socket_folder_name()
        self.shared: list[str] = []  # the folders of the host's /dev/shm that the engine sees
        self.settings = process_settings.read()
        self._pasta = find_program("pasta") if self.private_network else None
        self._folder: int | None = None
        self._status: int | None = None
        self._lock = threading.RLock()
        self._status_lock = threading.Lock()
        self._closed = False

        argv = helper_process.command(Supervisor.__module__)
        if isolated and os.geteuid() != 0:
            if not (sudo := find_program("sudo")):
                raise Unsupported(
                    "snapshots need privileges, and this user is not root.", fix=_PRIVILEGE_FIX
                )
            argv = [sudo, "--non-interactive", "--", *argv]
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={k: v for k, v in os.environ.items() if k in ("PATH", "LD_LIBRARY_PATH")},
                start_new_session=True,  # Ctrl-C goes to the owner, which passes it on
            )
        self._channel = Channel(ours)
        self._output = Output(listener)
        self.pipes = [f"pipe:[{os.fstat(fd).st_ino}]" for fd in self._output.write_ends]
        self.exit_fd, exit_end = os.pipe()
        fds = Fds([libc.pidfd_open(os.getpid()), *self._output.write_ends, exit_end])
        config: Config = {
            "isolated": self.isolated,
            "private_network": self.private_network,
            "pasta": self._pasta,
            "host_ports": list(host_ports),
            "run_dir": self.run_dir,
            "roots": dict(roots or {}),
            "temporary": temporary,
            "uid": os.getuid(),
            "gid": os.getgid(),
            "groups": os.getgroups(),
            "settings": self.settings,
        }
        with suppress(ConnectionError):  # the supervisor died, and `wait_until_ready` will say why
            calls.send_call(self._channel, Supervisor.set_up, (config, fds))
        close_all(fds)

    def wait_until_ready(self) -> int:
        """Return a descriptor of the run folder.

        Raises Unsupported if the sandbox cannot be made.
        """
        with self._lock:
            if self._closed:
                raise EngineDied("the engine has been closed")
            if self._folder is None:
                error: object
                try:
                    error, result = calls.receive_reply(self._channel, 60)
                except (EOFError, ConnectionError):
                    said = self._process.communicate()[1].decode(errors="replace").strip()
                    error = said.splitlines()[-1] if said else "it was killed"
                except TimeoutError:
                    error = "its first process does not answer"
                if error:
                    raise Unsupported(f"cannot make a sandbox ({error}).", fix=_PRIVILEGE_FIX)
                self.shared, (self._folder,) = result
            assert self._folder is not None
            return self._folder

    @property
    def folder(self) -> str:
        """The path by which the owner reaches the run folder."""
        known = self._folder
        return f"/proc/self/fd/{self.wait_until_ready() if known is None else known}"

    def call(
        self,
        method: Callable[[Supervisor, *Args], T],
        *args: *Args,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> T:
        """Run a method in the supervisor, and `meanwhile` here. If that raises, call `close`."""
        with self._lock:
            self.wait_until_ready()
            try:
                return calls.call(
                    self._channel, method, *args, callee="the sandbox", meanwhile=meanwhile
                )
            except calls.ConnectionLost as error:
                # The supervisor ends with the engine's main process, so say how that ended. If the
                # status is SIGKILL, it may be the supervisor that was killed.
                if (status := self.wait(0)) is None or status == -signal.SIGKILL:
                    raise
                how = f"signal {-status}" if status < 0 else f"exit status {status}"
                cause = f"the engine's main process had ended with {how}"
                raise error.restated(f"{error.problem}, because {cause}") from None

    def network_problem(self) -> str | None:
        """Wait for a private network to reach the outside. Returns the reason if it cannot."""
        if self.private_network and not self._pasta:
            return "pasta is not installed. Run `ray-ckpt setup`."
        return self.call(Supervisor.wait_for_network) if self.private_network else None

    def host_pids(self) -> list[int]:
        """The PIDs, as the host numbers them, of the processes under the one that we started."""
        return descendants(self._process.pid)

    def wait(self, timeout: float | None = None) -> int | None:
        """The main process's exit status, negative for a signal, or None if it still runs."""
        if self._status is None:
            ended = select.poll()
            ended.register(self.exit_fd, select.POLLIN)
            if ended.poll(None if timeout is None else timeout * 1000):
                self._read_status()
        return self._status

    def wait_for_output(self) -> None:
        """Wait until all output has been forwarded. Call it after the main process has ended."""
        self._output.finish()

    def _read_status(self) -> None:
        with self._status_lock:
            if self._status is None:
                # no status means that it was killed
                self._status = int(os.read(self.exit_fd, 16) or -9)

    def kill(self) -> None:
        """Start to end every process, without waiting. Safe from any thread, even during a call."""
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End every process, and wait until their memory is free."""
        self.kill()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(120)
            if self.wait(5) is None:  # a process is stuck in the kernel, perhaps in a driver
                self._status = -9
            self._output.finish()
            self._channel.close()
            if self._process.stderr:
                self._process.stderr.close()
            folder, self._folder = self._folder, None
            close_all([self.exit_fd] if folder is None else [self.exit_fd, folder])
