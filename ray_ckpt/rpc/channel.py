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


class DescriptorsLost(OSError):
    """A message arrived without all its descriptors. It is dropped, and the channel still works."""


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
            # Each batch travels with one byte: zero, or the number of the error that stopped it.
            try:
                self.socket.sendmsg([b"\0"], rights, socket.MSG_NOSIGNAL)
            except OSError as error:
                if isinstance(error, ConnectionError) or not error.errno:
                    raise
                self.socket.sendall(bytes([error.errno]), socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None = None) -> tuple[Any, list[int]]:
        """Return the next message, and its descriptors, which the caller must close."""
        self.socket.settimeout(timeout)
        size, count = _HEADER.unpack(self._read(_HEADER.size))
        message = marshal.loads(self._read(size))
        fds = array.array("i")
        problem = ""
        try:
            for _ in range(0, count, _FDS_AT_ONCE):
                space = socket.CMSG_SPACE(_FDS_AT_ONCE * fds.itemsize)
                data, rights, flags, _ = self.socket.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
                for _, _, payload in rights:
                    fds.frombytes(payload)
                if not data:
                    raise EOFError("the other process closed the connection")
                if data[0]:
                    problem = os.strerror(data[0])
                elif flags & socket.MSG_CTRUNC:
                    problem = "`ulimit -n` is too low, or a security policy forbids it"
            if problem:
                raise DescriptorsLost(f"cannot pass descriptors between processes ({problem})")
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
