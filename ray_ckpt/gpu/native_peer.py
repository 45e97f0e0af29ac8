"""Calls the steps of inside/ for a process that is not Python. They run in a helper of its own."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ray_ckpt.errors import EngineDied
from ray_ckpt.gpu import owned_process
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.peer import Args, T

if TYPE_CHECKING:
    import subprocess

    from ray_ckpt.gpu.helper import main as helper
else:
    helper = calls.Unimported("ray_ckpt.gpu.helper.main")


def native_agents(folder: str) -> list[int]:
    """The PIDs of the processes whose native agents listen in this folder."""
    names = (name.partition("-") for name in os.listdir(folder))
    pids = (int(pid) for kind, _, pid in names if kind == "agent")
    return sorted(pid for pid in pids if _listens(f"{folder}/agent-{pid}"))


class NativePeer:
    """See rpc.peer.Peer. Make it early, since its helper takes time to start.

    `open_folder` gives a descriptor of the folder in which the agent listens, and keeps that open.
    `libraries` is the folder of our native libraries, as the process sees it.
    """

    def __init__(
        self, pid: int, open_folder: Callable[[], int], libraries: str, env: Mapping[str, str]
    ) -> None:
        self.pid = pid
        self._open_folder = open_folder
        self._libraries = libraries
        self._env = env
        self._calling = threading.Lock()
        self._agent: tuple[int, int] | None = None  # the one to which the helper is attached
        self._start_helper()

    def call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        with self._calling:
            # The process has its notes, so another helper can go on where one has ended.
            if self._process.poll() is not None or self.has_new_agent():
                self.close()
                self._start_helper()
            if not self._agent:
                agent = self._identify_agent()
                self._call(helper.attach, self.pid, self._libraries, Fds([self._open_folder()]))
                self._agent = agent
            try:
                return self._call(function, *args, timeout=timeout)
            except EngineDied:
                self.close()
                raise
            finally:
                if self._process.poll() is None:
                    self._call(helper.end_step)

    def has_new_agent(self) -> bool:
        """Whether another program has this PID since the last call, as after an exec."""
        return self._agent is not None and self._agent != self._identify_agent()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _start_helper(self) -> None:
        self._process: subprocess.Popen[bytes]
        self._process, self._channel = owned_process.start(helper.__module__, self._env)
        self._agent = None

    def _identify_agent(self) -> tuple[int, int]:
        try:
            status = os.stat(f"agent-{self.pid}", dir_fd=self._open_folder())
        except FileNotFoundError:
            raise EngineDied(f"process {self.pid} has ended or does not answer") from None
        return status.st_ino, status.st_ctime_ns

    def _call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        callee = f"the helper for process {self.pid}"
        return calls.call(
            self._channel, function, *args, callee=callee, timeout=timeout, with_traceback=True
        )


def _listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        try:
            connection.connect(path)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)  # until the agent has closed its end, CRIU cannot dump the process
        except (FileNotFoundError, ConnectionError):
            return False
        except (BlockingIOError, TimeoutError):  # it is stopped
            pass
    return True
