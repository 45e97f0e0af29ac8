"""What the processes of a command are doing, from the host's /proc."""

import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node.kernel import read

# Socket states in /proc/net/tcp.
_LISTENING = "0A"
_TIME_WAIT = "06"

_SHELLS = {"sh", "ash", "dash", "bash", "ksh", "zsh", "busybox"}


class TcpSocket(NamedTuple):
    host: str
    port: int
    peer_port: int
    listens: bool
    inode: int  # 0 until it is accepted, and after it is closed


class Activity(NamedTuple):
    cpu_seconds: float
    bytes_moved: int
    waits_for_disk: bool


class Processes:
    """The processes of one run of a command at this moment, by their PIDs on the host."""

    def __init__(self, tree: Tree) -> None:
        # All processes of the sandbox, with parents before their children. That includes
        # ray-ckpt's own first process, and any that have detached from the command.
        self._all = tree.host_pids()
        self._private = tree.private_network
        # An isolated tree runs in a sandbox with its own PID namespace, and `tree.main.pid` is a
        # PID in there. Find the process that has it in the namespace directly below ours.
        depth = len(_pids(os.getpid()))
        found = (pid for pid in self._all if _pids(pid)[depth:] == [tree.main.pid])
        self._main = next(found, None) if tree.isolated else tree.main.pid

    def tcp_sockets(self) -> list[TcpSocket]:
        """Return all TCP sockets in the command's network, whichever process has them open."""
        tables = (read(f"/proc/{self._main}/net/{name}") for name in ("tcp", "tcp6"))
        rows = (line.split() for table in tables for line in table.splitlines()[1:])
        return [_socket(row) for row in rows if row[3] != _TIME_WAIT]

    def listeners(self) -> list[TcpSocket]:
        """Return the command's listening sockets, and not other programs' in the same network."""
        found = [sock for sock in self.tcp_sockets() if sock.listens]
        if self._private or any(map(_hides_descriptors, self._all)):
            return found
        own = {inode for pid in self._all for inode in _socket_inodes(pid)}
        return [sock for sock in found if sock.inode in own]

    def activity(self) -> Activity:
        """Return the totals so far, which include the children that have ended."""
        ticks = moved = 0
        waits = False
        for pid in self._all:
            if fields := read(f"/proc/{pid}/stat").rpartition(")")[2].split():
                ticks += sum(map(int, fields[11:15]))  # utime, stime, cutime and cstime
                waits = waits or fields[0] == "D"
            moved += sum(map(int, read(f"/proc/{pid}/io").split()[1:4:2]))  # rchar and wchar
        return Activity(ticks / os.sysconf("SC_CLK_TCK"), moved, waits)

    def path_to_listener(self, port: int) -> list[int]:
        """Return the PIDs from the main process down to one that listens on `port`, if any does."""
        wanted = {sock.inode for sock in self.listeners() if sock.port == port}
        path = [pid for pid in self._all if wanted & _socket_inodes(pid)][:1]
        while path and path[0] != self._main:
            parent = int(status(path[0]).get("PPid", 0))
            path = [parent, *path] if parent in self._all else []
        return path


def status(pid: int) -> dict[str, str]:
    lines = (line.partition(":") for line in read(f"/proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in lines}


def is_shell(pid: int) -> bool:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    return False


def _pids(pid: int) -> list[int]:
    """A process's PID in each namespace, from the host's inwards."""
    return list(map(int, status(pid).get("NSpid", "").split()))


def _socket(row: list[str]) -> TcpSocket:
    host, port = row[1].split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    family = socket.AF_INET if len(words) == 1 else socket.AF_INET6
    address = socket.inet_ntop(family, struct.pack(f"{len(words)}I", *words))
    peer_port = int(row[2].split(":")[1], 16)
    listens = row[3] == _LISTENING
    return TcpSocket(
        address.removeprefix("::ffff:"), int(port, 16), peer_port, listens, int(row[9])
    )


def _hides_descriptors(pid: int) -> bool:
    """Whether we may not read its descriptors, as with a program that has file capabilities."""
    is_running = not status(pid).get("State", "Z").startswith("Z")
    # Read the status again, since `access` also fails if the process has just ended.
    return is_running and not os.access(f"/proc/{pid}/fd", os.R_OK) and bool(status(pid))


def _socket_inodes(pid: int) -> set[int]:
    found = set()
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:["):
                    found.add(int(target[8:-1]))
    return found
