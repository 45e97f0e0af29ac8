"""Decides, before a dump, what becomes of each file and socket that the engine has open."""

import os
import re
import stat
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

from ray_ckpt.errors import NotCapturable
from ray_ckpt.front_end import FrontEnd, if_hooks
from ray_ckpt.gpu.inside.device_files import is_device
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.places import is_installed
from ray_ckpt.sandbox.client import Sandbox, Supervisor
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

_PLAIN_DEVICES = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}
_NOT_FILES = ("/proc/", "/sys/", "/memfd:", "/dev/zero", "/SYSV", "/[aio]")
_LOCK = re.compile(r"(^|[._-])lo?ck(file)?($|[._-])", re.IGNORECASE)
# A JVM keeps its counters for `jstat` in this file. Only the JVM itself and such tools read them.
_JVM_COUNTERS = re.compile(r"/tmp/hsperfdata_[^/]+/\d+")
_REOPEN = if_hooks(
    "Close it in before_snapshot() and reopen it in after_restore().",
    otherwise="Configure the server so that it does not keep this open.",
)

# What a restored copy gets in place of a file that the original had open:
#   shared    The content from the snapshot, which all copies read in place.
#   own       A duplicate of that content, for this copy alone.
#   log       The file on the node, opened again for appending.
#   cwd       The corresponding folder at or under the new launch's working folder.
#   database  The file on the node, opened again for an idle SQLite connection.
Treatment = Literal["shared", "own", "log", "cwd", "database"]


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
    flags: int
    criu_id: str = ""
    mode: int = 0
    size: int = 0
    deleted: bool = False
    private: bool = False
    locked: bool = False
    # Why the file cannot be examined. The fields from `criu_id` on are then unset.
    problem: str = ""


class Socket(msgspec.Struct):
    pid: int
    fd: int
    kind: str
    local: str
    peer: str
    listens: bool = False
    outside: bool = False
    inode: int = 0
    autobound: bool = False  # the kernel chose its port, and the program never asked for one


class Table(msgspec.Struct):
    """The engine's processes and what they have open, as the supervisor reads them in /proc."""

    processes: list[Process]
    files: list[File]
    sockets: list[Socket]

    def describe(self, pid: int) -> str:
        """Name a process for a message."""
        name = next(process.name for process in self.processes if process.pid == pid)
        return f"process {pid} ({name})"

    def unreadable(self, file: File, why: str) -> NotCapturable:
        """The error for a file that the supervisor cannot examine, read or pass on."""
        return NotCapturable(
            f"{self.describe(file.pid)} holds {file.path} ({file.how}), which cannot be read for "
            f"the snapshot: {why}.",
            fix=if_hooks(
                "Put it where root can read it, or close it in before_snapshot() and reopen it in "
                "after_restore().",
                otherwise="Put it where root can read it, such as on a local disk.",
            ),
        )


class Resources(msgspec.Struct):
    """The table, sorted by what a capture must do with each item."""

    table: Table
    installed: set[str] = set()  # files that every node has, which CRIU opens by their paths
    held: dict[str, tuple[Treatment, File]] = {}  # the other open files, by CRIU's name for each
    outbound: list[Socket] = []  # TCP connections that leave the engine, which are closed
    unbound: set[int] = set()  # the inodes of UDP clients, for which each copy gets a new port

    @property
    def size(self) -> int:
        """Roughly the bytes that a snapshot needs for all this."""
        files = sum(file.size for how, file in self.held.values() if how in ("shared", "own"))
        return files + sum(process.memory for process in self.table.processes)


def inspect(sandbox: Sandbox, launch: Launch, gpu_allowed: Collection[int] = ()) -> Resources:
    """Sort what the engine has open. Raise NotCapturable for anything that cannot be kept.

    The processes in `gpu_allowed` may still have a GPU's device files open.
    """
    table = msgspec.convert(sandbox.call(Supervisor.read_processes, list[int]()), Table)
    resources = Resources(table)
    for process in table.processes:
        if process.orphan:
            raise NotCapturable(
                f"{table.describe(process.pid)} has left the engine's process tree.",
                fix=if_hooks(
                    "Start it as an ordinary child, or end it in before_snapshot().",
                    otherwise="Start it as an ordinary child, not as a daemon.",
                ),
            )
    databases = _databases(sandbox)
    exclusions = Exclusions(launch)
    programs = _programs_at_own_path(table)
    for file in table.files:
        if file.problem:
            raise table.unreadable(file, file.problem)
        if file.criu_id in programs and not file.deleted:
            resources.installed.add(file.path)
        elif stat.S_ISDIR(file.mode):
            if _is_in_working_folder(file, launch):
                resources.held[file.criu_id] = "cwd", file
        elif not (is_device(file.path) and file.pid in gpu_allowed):
            _classify_file(file, resources, launch, exclusions, (file.pid, file.path) in databases)
    for sock in table.sockets:
        _classify_socket(sock, resources, sandbox.private_network)
    return resources


def _programs_at_own_path(table: Table) -> set[str]:
    """Return CRIU's names for the processes' executables, which a restore finds by their paths.

    They cannot come from the snapshot: programs read /proc/self/exe to run themselves again,
    and to find the files beside them.
    """
    paths = {
        file.path
        for file in table.files
        if file.how == "program"
        and not (file.deleted or file.private)
        and not file.path.startswith(f"{ROOTS_DIR}/.")  # the host's /dev/shm, which is not checked
    }
    return {file.criu_id for file in table.files if file.path in paths}


def _databases(sandbox: Sandbox) -> set[tuple[int, str]]:
    """Return the PID and path of each open database that lifecycle/inside/sqlite.py has listed."""
    return {
        (int(listing.name.partition("-")[2]), os.fsdecode(path))
        for listing in Path(sandbox.folder).glob("databases-*")
        for path in listing.read_bytes().split(b"\0")
    }


def _is_in_working_folder(file: File, launch: Launch) -> bool:
    cwd = os.path.realpath(launch.cwd)
    real = os.path.realpath(launch.outside(file.path))
    return file.path != "/" and not file.private and f"{real}/".startswith(f"{cwd}/")


def _classify_file(
    file: File, resources: Resources, launch: Launch, exclusions: Exclusions, is_database: bool
) -> None:
    if file.private or file.path in _PLAIN_DEVICES or file.path.startswith(_NOT_FILES):
        return
    holds = f"{resources.table.describe(file.pid)} holds"
    if not stat.S_ISREG(file.mode):
        what = "the pipe" if stat.S_ISFIFO(file.mode) else "the device"
        raise NotCapturable(f"{holds} {what} {file.path} ({file.how}).", fix=_REOPEN)

    access = file.flags & os.O_ACCMODE
    treatment: Treatment
    if access == os.O_RDONLY:
        if not file.deleted and is_installed(file.path, launch, exclusions):
            resources.installed.add(file.path)
            return
        treatment = "shared"
    elif is_database and not file.deleted:
        if file.locked:
            raise NotCapturable(
                f"{holds} the SQLite database {file.path} in a transaction, with rows unread, or "
                f"in WAL mode.",
                fix=_REOPEN,
            )
        treatment = "database"
    elif (
        file.deleted
        or _JVM_COUNTERS.fullmatch(file.path)
        or (access == os.O_RDWR and _is_lock(file, exclusions))
    ):
        treatment = "own"
    elif access == os.O_WRONLY and file.flags & os.O_APPEND:
        treatment = "log"
    else:
        # In the real file, copies would overwrite each other's data. In duplicates of the file,
        # what they write would be lost.
        raise NotCapturable(f"{holds} {file.path} open for writing ({file.how}).", fix=_REOPEN)

    earlier = resources.held.get(file.criu_id, (treatment, file))[0]
    if earlier != treatment and {"log", "database"} & {earlier, treatment}:
        raise NotCapturable(f"{holds} {file.path} open both to write and to read.", fix=_REOPEN)
    resources.held[file.criu_id] = ("own" if earlier == "own" else treatment), file


def _is_lock(file: File, exclusions: Exclusions) -> bool:
    """Whether it is an empty lock file. Other empty files may be output, which must not be lost."""
    if file.size or file.flags & os.O_APPEND or file.path.endswith(".log"):
        return False
    return bool(_LOCK.search(os.path.basename(file.path))) or exclusions.is_exempt_location(
        file.path
    )


def _is_udp_client(sock: Socket, table: Table) -> bool:
    """Whether the socket has a port only because it has sent, so that any other port will do."""
    port = ":" + sock.local.rpartition(":")[2]
    is_sent_to = any(it.kind == "udp" and it.peer.endswith(port) for it in table.sockets)
    # Our trace library marks the sockets that a program binds itself. In a process without that
    # library, `autobound` means nothing.
    marks = any(it.pid == sock.pid and "libray_ckpt_trace" in it.path for it in table.files)
    return sock.autobound and marks and not is_sent_to


def is_control_socket(path: str) -> bool:
    """Whether it is a socket on the host through which only an operator talks to the server.

    Each start of such a server takes the path from the one before, so a restored copy does too.
    That is not safe for other sockets: the processes of one copy could reach those of another.
    """
    is_on_host = path.startswith("/") and not path.startswith("/dev/shm/")
    return is_on_host and os.path.basename(path) == "gunicorn.ctl"


def _classify_socket(sock: Socket, resources: Resources, private_network: bool) -> None:
    process = resources.table.describe(sock.pid)
    shares = None
    if sock.kind == "unix":
        if sock.outside:
            peer = f" to {sock.peer}" if sock.peer else ""
            raise NotCapturable(
                f"{process} holds a Unix connection{peer} that leaves the engine (fd {sock.fd}).",
                fix=_REOPEN,
            )
        if sock.local.startswith("@"):
            shares = f"has bound the abstract socket {sock.local}"
        elif is_control_socket(sock.local):
            return
        elif sock.local and not sock.local.startswith("/dev/shm/"):
            raise NotCapturable(
                f"{process} has bound the socket {sock.local}, which copies would take from each "
                "other.",
                fix="Put it under $TMPDIR (tempfile.gettempdir()), which no other replica sees.",
            )
    elif sock.kind == "tcp" and sock.peer:
        ends = {(other.local, other.peer) for other in resources.table.sockets}
        if (sock.peer, sock.local) not in ends:
            resources.outbound.append(sock)
        else:
            shares = f"has a TCP connection within the engine, {sock.local} to {sock.peer}"
    elif not private_network and _is_udp_client(sock, resources.table):
        resources.unbound.add(sock.inode)
    elif sock.listens or (sock.kind == "udp" and sock.local):
        shares = f"has bound the {sock.kind.upper()} address {sock.local}"
    if shares and not private_network:
        raise NotCapturable(
            f"{process} {shares}, which copies cannot share.", fix=_advise_private_network
        )


def _advise_private_network(front_end: FrontEnd) -> str:
    alternative = ", or close it in before_snapshot()" if front_end.has_hooks else ""
    return f"Pass {front_end.spell('network', 'private')}{alternative}."
