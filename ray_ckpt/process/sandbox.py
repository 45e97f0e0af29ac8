"""The owner's handle on a supervisor and the processes under it."""

import os
import resource
import select
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ray_ckpt import helper
from ray_ckpt.channel import Channel, close_all
from ray_ckpt.errors import CheckpointError, Damaged, EngineDied, StoreError, Unsupported
from ray_ckpt.process.init.children import descendants
from ray_ckpt.process.output import Listener, Output
from ray_ckpt.process.programs import find_program
from ray_ckpt.snapshot.launch import RUN_DIR

PRIVILEGE_FIX = (
    "Run as root or as a user with passwordless sudo; a container also needs the settings in "
    "docs/containers.md."
)


class Sandbox:
    """Starts the supervisor without waiting for it. If not `isolated`, it needs no privileges."""

    def __init__(
        self,
        *,
        isolated: bool,
        private_network: bool = False,
        roots: Mapping[str, str] | None = None,
        host_ports: Sequence[int] = (),
        listener: Listener | None = None,
    ) -> None:
        self.isolated, self.private_network = isolated, isolated and private_network
        self.run_dir = RUN_DIR if isolated else _plain_run_dir()  # as the engine sees it
        self.shared: list[str] = []  # the host's folders that show in /dev/shm
        self._pasta = find_program("pasta") if self.private_network else None
        self._folder: int | None = None
        self._status: int | None = None
        self._lock, self._status_lock = threading.RLock(), threading.Lock()
        self._closed = False

        argv = helper.command("ray_ckpt.process.init.supervisor")
        if isolated and os.geteuid() != 0:
            if not (sudo := find_program("sudo")):
                raise Unsupported(
                    f"snapshots need privileges, and this is not root. {PRIVILEGE_FIX}"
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
        self._channel, self._output = Channel(ours), Output(listener)
        self.pipes = [f"pipe:[{os.fstat(fd).st_ino}]" for fd in self._output.write_ends]
        self.exit_fd, exit_end = os.pipe()
        fds = [os.pidfd_open(os.getpid()), *self._output.write_ends, exit_end]
        with suppress(ConnectionError):  # `wait_until_ready` says why
            self._channel.send(self._config(roots or {}, host_ports), fds)
        close_all(fds)

    def _config(self, roots: Mapping[str, str], host_ports: Sequence[int]) -> dict[str, Any]:
        with open("/proc/self/status") as status:
            umask = next(int(line.split()[1], 8) for line in status if line.startswith("Umask"))
        return {
            "isolated": self.isolated,
            "private_network": self.private_network,
            "pasta": self._pasta,
            "host_ports": list(host_ports),
            "run_dir": self.run_dir,
            "roots": dict(roots),
            "uid": os.getuid(),
            "gid": os.getgid(),
            "groups": os.getgroups(),
            "umask": umask,
            "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        }

    def wait_until_ready(self) -> int:
        """Raises Unsupported if there can be no sandbox."""
        with self._lock:
            if self._closed:
                raise EngineDied("the engine has been closed")
            if self._folder is None:
                try:
                    (error, facts), fds = self._channel.receive(60)
                except (EOFError, ConnectionError):
                    said = self._process.communicate()[1].decode(errors="replace").strip()
                    error, facts = "exit", said.splitlines()[-1] if said else "it was killed"
                except TimeoutError:
                    error, facts = "silence", "its first process does not answer"
                if error:
                    raise Unsupported(f"cannot make a sandbox ({facts}). {PRIVILEGE_FIX}")
                self._folder, self.shared = fds[0], facts["shared"]
            return self._folder

    @property
    def folder(self) -> str:
        """`run_dir` as the owner reaches it."""
        known = self._folder
        return f"/proc/self/fd/{self.wait_until_ready() if known is None else known}"

    def request(
        self,
        name: str,
        *args: Any,
        fds: Sequence[int] = (),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """Have the supervisor do something. A request that yields a descriptor returns that.

        If `meanwhile` raises, close the sandbox.
        """
        with self._lock:
            self.wait_until_ready()
            try:
                self._channel.send((name, args), fds)
                meanwhile()
                (error, result), received = self._channel.receive()
            except (EOFError, OSError):
                raise EngineDied(f"the engine ended during the step '{name}'") from None
        for kind in (Damaged, StoreError):
            if error == kind.__name__:
                raise kind(result)
        if error:
            raise CheckpointError(f"the sandbox failed at the step '{name}': {result}")
        return received[0] if received else result

    def network_problem(self) -> str | None:
        """Wait for a private network's way out, and say why there is none."""
        if self.private_network and not self._pasta:
            return "pasta is not installed (Debian and Ubuntu: apt-get install passt)"
        return self.request("network") if self.private_network else None

    def host_pids(self) -> list[int]:
        return descendants(self._process.pid)

    def wait(self, timeout: float | None = None) -> int | None:
        """The main process's exit status, negative for a signal, or None if it still runs."""
        if self._status is None:
            ended = select.poll()
            ended.register(self.exit_fd, select.POLLIN)
            if ended.poll(None if timeout is None else timeout * 1000):
                self._read_status()
        return self._status

    def _read_status(self) -> None:
        with self._status_lock:
            if self._status is None:
                self._status = int(os.read(self.exit_fd, 16) or -9)

    def kill(self) -> None:
        """Begin to end every process. Safe from any thread, also during a request."""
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
            if self.wait(5) is None:  # stuck in the kernel, say in a driver
                self._status = -9
            self._output.finish()
            self._channel.close()
            if self._process.stderr:
                self._process.stderr.close()
            folder, self._folder = self._folder, None
            close_all([self.exit_fd] if folder is None else [self.exit_fd, folder])


def _plain_run_dir() -> str:
    import tempfile

    # A socket's path has at most 107 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 40 else "/dev/shm"
    return os.path.join(parent, f"ray-ckpt-{os.urandom(8).hex()}")
