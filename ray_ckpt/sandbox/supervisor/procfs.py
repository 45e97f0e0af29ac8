"""Reads the engine's processes, open files and sockets from /proc, for sandbox/resources.py."""

import fcntl
import os
import socket
import stat
import struct
from contextlib import suppress
from typing import Any

from ray_ckpt.node import libc
from ray_ckpt.sandbox.supervisor import linux
from ray_ckpt.sandbox.supervisor.children import descendants
from ray_ckpt.sandbox.supervisor.messages import ProcessTable

Record = dict[str, Any]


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


def _file(pid: int, link: str, how: str, flags: int = 0) -> Record:
    fd = os.open(link, libc.O_PATH)
    try:
        info = os.fstat(fd)
        mount = int(_fields(f"/proc/self/fdinfo/{fd}")["mnt_id"])
    finally:
        os.close(fd)
    return {
        "pid": pid,
        "how": how,
        "link": link,
        "path": os.readlink(link),
        "criu_id": f"file[{mount:x}:{info.st_ino:x}]",
        "mode": info.st_mode,
        "size": info.st_size,
        "deleted": not info.st_nlink,
        "private": info.st_dev == os.stat("/dev/shm").st_dev,
        "flags": flags,
    }


def _descriptors(pid: int, found: ProcessTable) -> None:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{fd}"
        with suppress(FileNotFoundError):
            if stat.S_ISSOCK(os.stat(link).st_mode):
                found["sockets"].append(_socket(pid, int(fd)))
            elif os.readlink(link).startswith("/"):
                info = _fields(f"/proc/{pid}/fdinfo/{fd}")
                file = _file(pid, link, f"fd {fd}", int(info["flags"], 8))
                found["files"].append({**file, "locked": "lock" in info})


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
    with socket.socket(fileno=linux.borrow_fd(pid, fd)) as sock:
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
