"""The socket through which `ray-ckpt suspend` and `resume` reach a launcher.

Its name is abstract, so a killed launcher leaves no file. Both ends check who the other is.
"""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import cast

from ray_ckpt.errors import CheckpointError, EngineDied, Unsupported
from ray_ckpt.node import kernel
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.workloads.server.sleep import Sleep


def listen(sleep: Sleep) -> None:
    """Answer calls to `sleep` for as long as this process lives."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address("self"))
        listener.listen()
    except OSError as error:
        listener.close()
        logging.getLogger("ray_ckpt").warning("`ray-ckpt suspend` cannot reach us: %s", error)
    else:
        threading.Thread(target=_accept, args=(listener, sleep), daemon=True).start()


class Launcher:
    """A connection to another process's `Sleep`."""

    def __init__(self, sock: socket.socket, pid: int) -> None:
        self._channel, self._pid = Channel(sock), pid

    @classmethod
    def find(cls, pid: int) -> "Launcher | None":
        """None if that process is no launcher."""
        sock = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            sock.connect(_address(str(pid)))
            if _peer(sock)[0] == pid:
                return cls(sock, pid)
        sock.close()
        return None

    def call(self, method: Callable[[Sleep, *Args], T], *args: *Args) -> T:
        if "\nState:\tT" in kernel.read(f"/proc/{self._pid}/status"):
            raise Unsupported(f"Cannot reach process {self._pid}, which is stopped. Send SIGCONT.")
        try:
            calls.send_call(self._channel, method, args)
            error, result = calls.receive_reply(self._channel, None)
        except (EOFError, OSError):
            raise EngineDied(f"Process {self._pid} has ended, or is another user's.") from None
        if error:
            raise error if isinstance(error, CheckpointError) else CheckpointError(str(error))
        return cast(T, result)

    def close(self) -> None:
        self._channel.close()


def _accept(listener: socket.socket, sleep: Sleep) -> None:
    while True:
        try:
            sock, _ = listener.accept()
        except OSError:  # out of descriptors
            threading.Event().wait(0.1)
        else:
            threading.Thread(target=_answer, args=(sock, sleep), daemon=True).start()


def _answer(sock: socket.socket, sleep: Sleep) -> None:
    with closing(Channel(sock)) as channel, suppress(EOFError, OSError):
        while _peer(sock)[1] in (0, os.geteuid()):
            calls.answer_next(channel, sleep)


def _address(pid: str) -> str:
    """Containers that share a network may each have a process of this number."""
    namespace = os.stat(f"/proc/{pid}/ns/pid").st_ino
    numbers = kernel.read(f"/proc/{pid}/status").partition("NSpid:")[2].partition("\n")[0]
    return f"\0ray-ckpt-launcher-{namespace}-{numbers.rpartition(chr(9))[2]}"


def _peer(sock: socket.socket) -> tuple[int, int]:
    """Its process and its user."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
