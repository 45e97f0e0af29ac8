"""Calls functions in one process of an engine, through the agent in inside/agent.py."""

import socket
from collections.abc import Callable
from contextlib import suppress

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.sandbox.client import Sandbox


class Agent:
    """The owner's end of one process's agent; see rpc.peer.Peer."""

    def __init__(self, sandbox: Sandbox, pid: int, is_main: bool = False) -> None:
        self.pid = pid
        self._sandbox = sandbox
        self._is_main = is_main

    def _connect(self) -> socket.socket | None:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(f"{self._sandbox.folder}/agents/{self.pid}")
        except (FileNotFoundError, ConnectionRefusedError):
            sock.close()
            return None
        except BaseException:
            sock.close()
            raise
        return sock

    def call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        waited = 0.0
        while not (sock := self._connect()):  # the main process may still be starting
            waited += 0.005
            if not self._is_main or self._sandbox.wait(0.005) is not None or waited > 120:
                raise self._gone()
        callee = f"process {self.pid} of the engine"
        with sock:
            try:
                result = calls.call(
                    Channel(sock),
                    function,
                    *args,
                    callee=callee,
                    timeout=timeout,
                    with_traceback=True,
                )
            except calls.ConnectionLost:
                raise self._gone() from None
            except CheckpointError as error:
                if not isinstance(error, calls.CallTimedOut):
                    _hang_up(sock)
                raise
            _hang_up(sock)
        return result

    def listens(self) -> bool:
        if sock := self._connect():
            with sock:
                _hang_up(sock)
        return sock is not None

    def _gone(self) -> EngineDied:
        status = self._sandbox.wait(1 if self._is_main else 0)
        if status is None:
            return EngineDied(f"process {self.pid} of the engine has ended or does not answer")
        return EngineDied(f"the engine {describe_exit(status)}")


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _hang_up(sock: socket.socket) -> None:
    """Wait for the agent to close its end: until then the process cannot be dumped."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(30)
        sock.recv(1)
