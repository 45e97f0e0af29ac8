"""Decides, before a dump, what becomes of each thing that the engine holds."""

import os
import re
import stat
from collections.abc import Collection
from typing import Literal

import msgspec

from ray_ckpt.errors import NotCapturable
from ray_ckpt.process.sandbox import Sandbox
from ray_ckpt.snapshot.inputs import is_installed
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.snapshot.places import Noise

_PLAIN_DEVICES = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}
_NOT_FILES = ("/proc/", "/sys/", "/memfd:", "/dev/zero", "/SYSV", "/[aio]")
_LOCK = re.compile(r"(^|[._-])lo?ck(file)?($|[._-])", re.IGNORECASE)
_REOPEN = "Close it in before_snapshot() and reopen it in after_restore()."
_PRIVATE = 'Pass network="private", or close it in before_snapshot().'

# shared: read from the snapshot in place. own: each clone gets a copy.
# log: reopened on the host for appending. cwd: the restoring launch's own.
Treatment = Literal["shared", "own", "log", "cwd"]


class Process(msgspec.Struct):
    pid: int
    name: str
    memory: int
    orphan: bool


class File(msgspec.Struct):
    pid: int
    how: str
    link: str
    path: str
    criu_id: str
    mode: int
    size: int
    deleted: bool
    private: bool
    flags: int


class Socket(msgspec.Struct):
    pid: int
    fd: int
    kind: str
    local: str
    peer: str
    listens: bool = False
    outside: bool = False


class Survey(msgspec.Struct):
    processes: list[Process]
    files: list[File]
    sockets: list[Socket]

    def holder(self, pid: int) -> str:
        name = next(process.name for process in self.processes if process.pid == pid)
        return f"process {pid} ({name})"


class Holdings(msgspec.Struct):
    survey: Survey
    installed: set[str] = set()  # CRIU finds these by path
    held: dict[str, tuple[Treatment, File]] = {}  # by CRIU's name for the file
    outbound: list[Socket] = []

    @property
    def size(self) -> int:
        """Roughly the bytes that a snapshot needs for all this."""
        files = sum(file.size for how, file in self.held.values() if how in ("shared", "own"))
        return files + sum(process.memory for process in self.survey.processes)


def inspect(sandbox: Sandbox, launch: Launch, gpu_allowed: Collection[int] = ()) -> Holdings:
    """Raise NotCapturable for what cannot be kept. Those in `gpu_allowed` will let the GPU go."""
    survey = msgspec.convert(sandbox.request("survey"), Survey)
    holdings = Holdings(survey)
    for process in survey.processes:
        if process.orphan:
            raise NotCapturable(
                f"{survey.holder(process.pid)} has left the engine's process tree. "
                "Start it as an ordinary child, or end it in before_snapshot()."
            )
    cwd = os.path.realpath(launch.cwd)
    for file in survey.files:
        if file.how == "cwd":
            if os.path.realpath(launch.outside(file.path)) == cwd and file.path != "/":
                holdings.held[file.criu_id] = "cwd", file
        elif not (file.path.startswith("/dev/nvidia") and file.pid in gpu_allowed):
            _sort_file(file, holdings, launch)
    for sock in survey.sockets:
        _sort_socket(sock, holdings, sandbox.private_network)
    return holdings


def _sort_file(file: File, holdings: Holdings, launch: Launch) -> None:
    if file.private or file.path in _PLAIN_DEVICES or file.path.startswith(_NOT_FILES):
        return
    holds = f"{holdings.survey.holder(file.pid)} holds"
    if stat.S_ISDIR(file.mode):
        return
    if not stat.S_ISREG(file.mode):
        what = "the pipe" if stat.S_ISFIFO(file.mode) else "the device"
        raise NotCapturable(f"{holds} {what} {file.path} ({file.how}). {_REOPEN}")

    access = file.flags & os.O_ACCMODE
    treatment: Treatment
    if access == os.O_RDONLY:
        if not file.deleted and is_installed(file.path, launch):
            holdings.installed.add(file.path)
            return
        treatment = "shared"
    elif file.deleted or (access == os.O_RDWR and _is_lock(file, launch)):
        treatment = "own"
    elif access == os.O_WRONLY and file.flags & os.O_APPEND:
        treatment = "log"
    else:
        # Clones would overwrite each other in the real file, and lose their writes in a copy.
        raise NotCapturable(f"{holds} {file.path} open for writing ({file.how}). {_REOPEN}")

    earlier = holdings.held.get(file.criu_id, (treatment, file))[0]
    if earlier != treatment and "log" in (earlier, treatment):
        raise NotCapturable(f"{holds} {file.path} open both to append and to read. {_REOPEN}")
    holdings.held[file.criu_id] = ("own" if earlier == "own" else treatment), file


def _is_lock(file: File, launch: Launch) -> bool:
    """Any other empty file may be output, which would be lost in a copy."""
    if file.size or file.flags & os.O_APPEND or file.path.endswith(".log"):
        return False
    return bool(_LOCK.search(os.path.basename(file.path))) or Noise(launch)(file.path)


def _sort_socket(sock: Socket, holdings: Holdings, private_network: bool) -> None:
    holder = holdings.survey.holder(sock.pid)
    shares = None
    if sock.kind == "unix":
        if sock.outside:
            peer = f" to {sock.peer}" if sock.peer else ""
            raise NotCapturable(
                f"{holder} holds a Unix connection{peer} that leaves the engine "
                f"(fd {sock.fd}). {_REOPEN}"
            )
        if sock.local.startswith("@"):
            shares = f"has bound the abstract socket {sock.local}"
        elif sock.local and not sock.local.startswith("/dev/shm/"):
            raise NotCapturable(
                f"{holder} has bound the socket {sock.local}, which clones would take from each "
                "other. Put it under tempfile.gettempdir(), which is private to each replica."
            )
    elif sock.kind == "tcp" and sock.peer:
        ends = {(other.local, other.peer) for other in holdings.survey.sockets}
        if (sock.peer, sock.local) not in ends:
            holdings.outbound.append(sock)
        else:
            shares = f"has a TCP connection within the engine, {sock.local} to {sock.peer}"
    elif sock.listens or (sock.kind == "udp" and sock.local):
        shares = f"has bound the {sock.kind.upper()} address {sock.local}"
    if shares and not private_network:
        raise NotCapturable(f"{holder} {shares}, which clones cannot share. {_PRIVATE}")
