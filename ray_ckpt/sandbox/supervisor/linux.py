"""System calls that Python 3.11 does not offer."""

import ctypes as C
import os
import struct

from ray_ckpt.node import libc

NEWTIME, NEWNS, NEWIPC, NEWPID, NEWNET = 0x80, 0x20000, 0x8000000, 0x20000000, 0x40000000
NOSUID, NODEV, NOEXEC, BIND, RECURSIVE, SLAVE = 2, 4, 8, 0x1000, 0x4000, 0x80000
READ_ONLY, REMOUNT = 1, 32

_libc = C.CDLL(None, use_errno=True)


def _checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(C.get_errno(), f"{what}: {os.strerror(C.get_errno())}")
    return result


def _prctl(option: int, *values: int) -> None:
    padded = [C.c_ulong(value) for value in (*values, 0, 0, 0)[:4]]
    _checked("prctl", _libc.prctl(option, *padded))


def unshare(flags: int) -> None:
    _checked("unshare", _libc.unshare(flags))


def setns(fd: int) -> None:
    _checked("setns", _libc.setns(fd, 0))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(f"mount {target}", _libc.mount(*names, C.c_ulong(flags), options.encode()))


def is_tmpfs(path: str) -> bool:
    facts = (C.c_long * 16)()
    _checked(f"statfs {path}", _libc.statfs(os.fsencode(path), facts))
    return bool(facts[0] == 0x01021994)  # TMPFS_MAGIC


def die_with_parent() -> None:
    _prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL


def adopt_orphans() -> None:
    _prctl(36, 1)  # PR_SET_CHILD_SUBREAPER


def refuse_io_uring_and_mptcp() -> None:
    """Install a seccomp filter by which the kernel seems to lack io_uring and Multipath TCP.

    CRIU can dump neither, and Go listens with Multipath TCP by default. Programs then fall back to
    epoll and plain TCP.
    """
    steps = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 0, 1, 425),  # io_uring_setup?
        (0x06, 0, 0, 0x50026),  # then fail with ENOSYS
        (0x15, 0, 3, 41),  # socket?
        (0x20, 0, 0, 32),  # then load its protocol
        (0x15, 0, 1, 262),  # IPPROTO_MPTCP?
        (0x06, 0, 0, 0x5005D),  # then fail with EPROTONOSUPPORT
        (0x06, 0, 0, 0x7FFF0000),  # else allow
    ]
    code = C.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = C.create_string_buffer(struct.pack("HP", len(steps), C.addressof(code)))
    _prctl(22, 2, C.addressof(program))  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER


def fanotify_group() -> int:
    close_on_exec = 0x1
    unlimited_queue = 0x10
    opened_as = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
    return _checked("fanotify", _libc.fanotify_init(close_on_exec | unlimited_queue, opened_as))


def fanotify_mark_mount(group: int, point: bytes, mask: int) -> None:
    flags = 0x11  # FAN_MARK_ADD | FAN_MARK_MOUNT
    _checked("fanotify", _libc.fanotify_mark(group, flags, C.c_uint64(mask), -100, point))


def fanotify_unmark_all(group: int) -> None:
    flags = 0x90  # FAN_MARK_FLUSH | FAN_MARK_MOUNT
    _checked("fanotify", _libc.fanotify_mark(group, flags, C.c_uint64(0), -100, None))


def borrow_fd(pid: int, fd: int) -> int:
    """Duplicate another process's file descriptor into this process."""
    process = libc.pidfd_open(pid)
    try:
        return _checked("pidfd_getfd", _libc.syscall(438, process, fd, 0))
    finally:
        os.close(process)


def disconnect(fd: int) -> None:
    """Reset a TCP connection without closing its descriptor, and wake whoever polls it."""
    _checked("disconnect", _libc.connect(fd, bytes(16), 16))  # AF_UNSPEC
