"""Linux calls and constants that some builds of Python leave out.

A Python that was compiled against old system headers, as many of conda-forge's were, lacks
os.pidfd_open, os.O_PATH and others, although the kernel that it runs on has them. We use this
module with every Python, so that all of them run the same code. The numbers are those of x86-64.
"""

import ctypes
import os

O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY
F_OFD_GETLK = 36
F_OFD_SETLK = 37
MADV_HUGEPAGE = 14
TCP_USER_TIMEOUT = 18

_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with FALLOC_FL_KEEP_SIZE
# The C library may lack a function for these, or have one that does more, so they are called by
# number.
_NUMBERS = {
    "setresuid": 117,
    "setresgid": 119,
    "fallocate": 285,
    "prlimit64": 302,
    "memfd_create": 319,
    "pidfd_send_signal": 424,
    "pidfd_open": 434,
}
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def pidfd_open(pid: int) -> int:
    """Return a descriptor that refers to a process, and becomes readable when the process ends."""
    return _call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("pidfd_send_signal", pidfd, number, 0, 0)


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in RAM. The name only labels the file in /proc."""
    return _call("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def punch_hole(fd: int, offset: int, size: int) -> None:
    """Free a part of a file, which then reads as zeros."""
    _call("fallocate", fd, _PUNCH_HOLE, offset, size)


def set_limit(pid: int, kind: int, soft: int, hard: int) -> None:
    """Set a resource limit of a process, as resource.prlimit does. -1 means unlimited."""
    _call("prlimit64", pid, kind, bytes((ctypes.c_int64 * 2)(soft, hard)), 0)


def set_real_ids(uid: int, gid: int) -> None:
    """Set the real user and group of this thread. The functions of `os` set every thread's."""
    _call("setresgid", gid, -1, -1)
    _call("setresuid", uid, -1, -1)


def _call(name: str, *arguments: int | bytes) -> int:
    # syscall() reads each argument as a long, and ctypes would pass a Python integer as an int.
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    result: int = _syscall(ctypes.c_long(_NUMBERS[name]), *words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
