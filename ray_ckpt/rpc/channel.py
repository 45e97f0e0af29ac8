"""Sends messages and file descriptors between our own processes, over a Unix stream socket.

Helper processes import this module in a bare interpreter, so it uses only the standard library. A
message is anything that `marshal` can write.
"""

from __future__ import annotations

import array
import marshal
import os
import socket
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_HEADER = struct.Struct("<QI")
_FDS_AT_ONCE = 250  # The kernel accepts at most 253 in one message.


class Channel:
    """One end of a connection.

    If the other end has closed, it raises EOFError or ConnectionError.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        body = marshal.dumps(message)
        self.socket.sendall(_HEADER.pack(len(body), len(fds)) + body, socket.MSG_NOSIGNAL)
        for at in range(0, len(fds), _FDS_AT_ONCE):
            batch = array.array("i", fds[at : at + _FDS_AT_ONCE])
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, batch)]
            self.socket.sendmsg([b"f"], rights, socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None = None) -> tuple[Any, list[int]]:
        """Return the next message, and its descriptors, which the caller must close."""
        self.socket.settimeout(timeout)
        size, count = _HEADER.unpack(self._read(_HEADER.size))
        message = marshal.loads(self._read(size))
        fds = array.array("i")
        try:
            while len(fds) < count:
                space = socket.CMSG_SPACE(_FDS_AT_ONCE * fds.itemsize)
                data, rights, flags, _ = self.socket.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
                for _, _, payload in rights:
                    fds.frombytes(payload)
                if not data:
                    raise EOFError("the other process closed the connection")
                if flags & socket.MSG_CTRUNC:
                    raise OSError(f"cannot receive {count} descriptors: raise `ulimit -n`")
        except BaseException:
            close_all(fds)
            raise
        return message, list(fds)

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            got = self.socket.recv_into(rest)
            if not got:
                raise EOFError("the other process closed the connection")
            rest = rest[got:]
        return data


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
