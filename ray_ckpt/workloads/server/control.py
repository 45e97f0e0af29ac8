"""The socket through which `ray-ckpt suspend` and `resume` reach a launcher.

It has an abstract name, so a killed launcher leaves no file behind. Anyone can use such a name, so
each end checks which process or user is at the other.
"""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import msgspec

from ray_ckpt.errors import EngineDied, Unsupported
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.lifecycle.sleep import Sleeper
from ray_ckpt.node import kernel
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T


class SleepCalls:
    """The methods of a Sleeper that another process can call, with plain data for its structs."""

    sleeper: Sleeper

    def name(self) -> str:
        return self.sleeper.name

    def sleep(self, plan: dict[str, Any], timeout: float) -> int | None:
        return self.sleeper.sleep(SleepPlan(**plan), timeout)

    def wake(self) -> bool:
        return self.sleeper.wake()

    def sizes(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self.sleeper.sizes())


def listen(sleeper: Sleeper) -> None:
    """Answer calls to `sleeper` for as long as this process lives."""
    receiver = SleepCalls()
    receiver.sleeper = sleeper
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address("self"))
        listener.listen()
    except OSError as error:
        listener.close()
        logging.getLogger("ray_ckpt").warning("`ray-ckpt suspend` cannot reach us: %s", error)
    else:
        threading.Thread(target=_accept, args=(listener, receiver), daemon=True).start()


class Launcher:
    """A connection to the Sleeper in a launcher's process, with the same methods."""

    def __init__(self, sock: socket.socket, pid: int) -> None:
        self._channel = Channel(sock)
        self._pid = pid

    @classmethod
    def find(cls, pid: int) -> "Launcher | None":
        """None if that process is not a launcher."""
        sock = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            sock.connect(_address(str(pid)))
            if _peer(sock)[0] == pid:
                return cls(sock, pid)
        sock.close()
        return None

    @property
    def name(self) -> str:
        return self._call(SleepCalls.name)

    def sleep(self, plan: SleepPlan, timeout: float) -> int | None:
        return self._call(SleepCalls.sleep, msgspec.structs.asdict(plan), timeout)

    def wake(self) -> bool:
        return self._call(SleepCalls.wake)

    def sizes(self) -> Sizes:
        return Sizes(**self._call(SleepCalls.sizes))

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Callable[[SleepCalls, *Args], T], *args: *Args) -> T:
        if "\nState:\tT" in kernel.read(f"/proc/{self._pid}/status"):
            raise Unsupported(
                f"Cannot reach process {self._pid}, which is stopped.", fix="Send SIGCONT."
            )
        try:
            return calls.call(self._channel, method, *args, callee=f"process {self._pid}")
        except calls.ConnectionLost:
            raise EngineDied(f"Process {self._pid} has ended, or is another user's.") from None


def _accept(listener: socket.socket, receiver: SleepCalls) -> None:
    while True:
        try:
            sock, _ = listener.accept()
        except OSError:  # out of descriptors
            threading.Event().wait(0.1)
        else:
            threading.Thread(target=_answer, args=(sock, receiver), daemon=True).start()


def _answer(sock: socket.socket, receiver: SleepCalls) -> None:
    with closing(Channel(sock)) as channel, suppress(EOFError, OSError):
        while _peer(sock)[1] in (0, os.geteuid()):
            calls.answer_next(channel, receiver)


def _address(pid: str) -> str:
    """The name includes the PID namespace, since containers that share a network share names."""
    namespace = os.stat(f"/proc/{pid}/ns/pid").st_ino
    numbers = kernel.read(f"/proc/{pid}/status").partition("NSpid:")[2].partition("\n")[0]
    return f"\0ray-ckpt-launcher-{namespace}-{numbers.rpartition(chr(9))[2]}"


def _peer(sock: socket.socket) -> tuple[int, int]:
    """The PID and the user ID of the process at the other end."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
