"""Reads the engine's processes, open files and sockets from /proc, for sandbox/resources.py."""

import errno
import fcntl
import os
import socket
import stat
import struct
from contextlib import ExitStack, suppress
from typing import Any

from ray_ckpt.node import libc
from ray_ckpt.sandbox.supervisor import linux
from ray_ckpt.sandbox.supervisor.children import descendants
from ray_ckpt.sandbox.supervisor.messages import ProcessTable

Record = dict[str, Any]

_READ_AT_ONCE = os.O_RDONLY | os.O_NONBLOCK
_CLOSED = (errno.ENOENT, errno.EBADF, errno.ENOTSOCK)


def read_processes(main: int, ours: set[int]) -> ProcessTable:
    """The processes, files and sockets of the sandbox, leaving out the processes in `ours`."""
    # The tree is read second. A child that starts in between would otherwise pass for an orphan.
    in_sandbox = descendants(1)
    tree = {main, *descendants(main)}
    found: ProcessTable = {"processes": [], "files": [], "sockets": []}
    for pid in in_sandbox:
        with suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
            status = _fields(f"/proc/{pid}/status")
            if pid in ours or status["State"].startswith("Z"):
                continue
            memory = sum(int(status.get(k, "0").split()[0]) for k in ("RssAnon", "RssShmem"))
            found["processes"].append(
                {
                    "pid": pid,
                    "name": status["Name"],
                    "memory": memory << 10,
                    "orphan": pid not in tree,
                }
            )
            found["files"].append(_file(pid, f"/proc/{pid}/cwd", "cwd"))
            found["files"].append(_file(pid, f"/proc/{pid}/exe", "program"))
            _descriptors(pid, found)
            _mappings(pid, found)
    return found


def _fields(path: str) -> dict[str, str]:
    with open(path, errors="replace") as lines:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def open_for_reading(link: str, criu_id: str) -> int | None:
    """Open a regular file that `read_processes` listed. Returns None if it has been closed since.

    The link may lead to another file by now. To open that could block, as a FIFO does, or have
    effects, as a device does. So the file is identified first, without being opened.
    """
    with ExitStack() as stack:
        try:
            stack.callback(os.close, found := os.open(link, libc.O_PATH))
        except (FileNotFoundError, ProcessLookupError):
            return None
        if _criu_id(found) != criu_id or not stat.S_ISREG(os.fstat(found).st_mode):
            return None
        stack.callback(os.close, fd := os.open(f"/proc/self/fd/{found}", _READ_AT_ONCE))
        os.pread(fd, 1, 0)  # some file systems let anyone open a file, and refuse only the read
        return os.dup(fd)


def _criu_id(fd: int) -> str:
    mount = int(_fields(f"/proc/self/fdinfo/{fd}")["mnt_id"])
    return f"file[{mount:x}:{os.fstat(fd).st_ino:x}]"


def _file(pid: int, link: str, how: str, flags: int = 0) -> Record:
    """Describe a file. Raises FileNotFoundError if the process no longer has it."""
    record: Record = {"pid": pid, "how": how, "link": link, "path": "a file", "flags": flags}
    fd = os.open(link, libc.O_PATH)
    try:
        record["path"] = os.readlink(f"/proc/self/fd/{fd}")
        info = os.fstat(fd)
        return record | {
            "criu_id": _criu_id(fd),
            "mode": info.st_mode,
            "size": info.st_size,
            "deleted": not info.st_nlink,
            "private": info.st_dev == os.stat("/dev/shm").st_dev,
        }
    except OSError as error:  # as on a dead network mount, or a FUSE mount that excludes root
        return record | {"problem": error.strerror}
    finally:
        os.close(fd)


def _descriptors(pid: int, found: ProcessTable) -> None:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{fd}"
        try:
            target = _target(link)
            if target.startswith("socket:"):
                found["sockets"].append(_socket(pid, int(fd)))
            elif target.startswith("/"):
                info = _fields(f"/proc/{pid}/fdinfo/{fd}")
                file = _file(pid, link, f"fd {fd}", int(info["flags"], 8))
                found["files"].append({**file, "locked": "lock" in info})
        except OSError as error:
            if error.errno not in _CLOSED:  # the process runs, and may close or reuse a descriptor
                raise


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return "/"  # it is a file, and `_file` reports the problem


def _mappings(pid: int, found: ProcessTable) -> None:
    seen = set()
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            span, rights, _, device, inode, *path = line.split(maxsplit=5)
            writes = b"w" in rights and b"s" in rights
            mapping = (device, inode, *path, writes)
            if not path or not path[0].startswith(b"/") or mapping in seen:
                continue
            seen.add(mapping)
            start, end = (int(address, 16) for address in span.split(b"-"))
            link = f"/proc/{pid}/map_files/{start:x}-{end:x}"
            with suppress(FileNotFoundError):
                flags = os.O_RDWR if writes else os.O_RDONLY
                found["files"].append(_file(pid, link, "mapped", flags))


def _socket(pid: int, fd: int) -> Record:
    with ExitStack() as stack:
        stack.callback(os.close, borrowed := linux.borrow_fd(pid, fd))
        sock = socket.socket(fileno=borrowed)
        stack.callback(sock.detach)
        record: Record = {"pid": pid, "fd": fd, "kind": "other", "local": "", "peer": ""}
        if sock.family == socket.AF_UNIX:
            record["kind"] = "unix"
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            peer_pid, peer_uid, _ = struct.unpack("iii", credentials)
            # A peer outside our PID namespace has PID 0. With no peer, the uid is -1.
            record["outside"] = peer_pid == 0 and peer_uid != -1
        elif sock.family in (socket.AF_INET, socket.AF_INET6):
            record["kind"] = "tcp" if sock.type == socket.SOCK_STREAM else "udp"
        else:
            return record
        if record["kind"] == "tcp":
            record["listens"] = bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        record["local"] = _address(sock.getsockname())
        if record["kind"] == "udp" and record["local"] and sock.type == socket.SOCK_DGRAM:
            record["inode"] = os.fstat(sock.fileno()).st_ino
            marked = fcntl.fcntl(sock, fcntl.F_GETSIG)  # by native/trace/sockets.c
            with open("/proc/sys/net/ipv4/ip_local_port_range") as ports:
                lowest, highest = map(int, ports.read().split())
            record["autobound"] = not marked and lowest <= sock.getsockname()[1] <= highest
        with suppress(OSError):
            record["peer"] = _address(sock.getpeername())
        return record


def _address(address: Any) -> str:
    if isinstance(address, bytes):
        return "@" + address[1:].decode(errors="replace").rstrip("\0")
    if isinstance(address, str):
        return address
    return f"{address[0].removeprefix('::ffff:')}:{address[1]}" if address[1] else ""
