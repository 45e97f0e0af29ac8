"""Calls C functions in another process, through its native agent (native/alloc/agent.c)."""

import array
import ctypes as C
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from ray_ckpt.errors import EngineDied, Unsupported
from ray_ckpt.gpu import process
from ray_ckpt.gpu.process import DRIVER, GLOBAL, Descriptor, NoSuchFunction, OwnProcess

_MOST_ARGUMENTS = 12
_WORD, _BUFFER, _DESCRIPTOR = range(3)
_REQUEST = struct.Struct(f"48sQ{_MOST_ARGUMENTS}Q{_MOST_ARGUMENTS}si")
_REPLY = struct.Struct("qii")
_CREDENTIALS = struct.Struct("iII")
_HANG_UP_SECONDS = 30


class RemoteProcess(OwnProcess):
    """Each of our threads has a connection, and so a thread of its own in the other process.

    `folder` has the agent's sockets, and `libraries` is the folder of our own libraries as that
    process sees it.
    """

    is_own = False

    def __init__(self, folder: str, pid: int, libraries: str) -> None:
        self._folder = folder
        self._pid = pid
        self._outer_pid = 0
        self._libraries = libraries
        self._handles = {GLOBAL: 0, DRIVER: 0}
        self._connections: dict[int, socket.socket] = {}  # by thread
        self._lasting_threads: set[int] = set()

    def pid(self) -> int:
        return self._pid

    def outer_pid(self) -> int:
        if not self._outer_pid:
            process.call("getpid")  # the kernel says which process has sent the reply
        return self._outer_pid

    def use_lasting_thread(self) -> None:
        self._lasting_threads.add(threading.get_ident())

    def call(self, library: str, name: str, args: tuple[object, ...]) -> int:
        handle = self._handle(library)
        thread = threading.get_ident()
        try:
            if thread in self._lasting_threads:
                connection = self._connect("locker")
                try:
                    return self._exchange(connection, handle, name, args)
                finally:
                    _hang_up(connection)
            if thread not in self._connections:
                self._connections[thread] = self._connect("agent")
            return self._exchange(self._connections[thread], handle, name, args)
        except (EOFError, ConnectionError, FileNotFoundError):
            raise EngineDied(f"process {self._pid} has ended or does not answer") from None

    def disconnect(self) -> None:
        """CRIU cannot dump a process that has a connection to us."""
        while self._connections:
            _hang_up(self._connections.popitem()[1])

    def _handle(self, library: str) -> int:
        if library not in self._handles:
            path = f"{self._libraries}/libray_ckpt_{library}.so"
            if not (handle := process.call_for_address("dlopen", os.fsencode(path), os.RTLD_NOW)):
                raise Unsupported(
                    f"Process {self._pid} cannot load {path}.", fix="Let its user read that file."
                )
            self._handles[library] = handle
        return self._handles[library]

    def _connect(self, name: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            connection.connect(f"{self._folder}/{name}-{self._pid}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _exchange(
        self, connection: socket.socket, library: int, name: str, args: tuple[Any, ...]
    ) -> int:
        values = [0] * _MOST_ARGUMENTS
        kinds = bytearray(_MOST_ARGUMENTS)
        buffers: list[memoryview] = []
        rights = []
        for at, argument in enumerate(args):
            if isinstance(argument, Descriptor):
                kinds[at] = _DESCRIPTOR
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [argument]))]
            elif (buffer := _as_buffer(argument)) is not None:
                kinds[at] = _BUFFER
                values[at] = len(buffer)
                buffers.append(buffer)
            else:
                values[at] = (getattr(argument, "value", argument) or 0) % 2**64
        message = b"".join([_REQUEST.pack(name.encode(), library, *values, kinds, 0), *buffers])
        sent = connection.sendmsg([message], rights, socket.MSG_NOSIGNAL)
        if sent < len(message):
            connection.sendall(message[sent:], socket.MSG_NOSIGNAL)
        reply = self._receive(connection, _REPLY.size + sum(map(len, buffers)))
        at = _REPLY.size
        for buffer in buffers:
            if not buffer.readonly:
                buffer[:] = reply[at : at + len(buffer)]
            at += len(buffer)
        result, error, is_found = _REPLY.unpack_from(reply)
        if not is_found:
            raise NoSuchFunction(name)
        C.set_errno(error)
        return int(result)

    def _receive(self, connection: socket.socket, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            space = socket.CMSG_SPACE(_CREDENTIALS.size)
            part, control, _, _ = connection.recvmsg(size - len(data), space, socket.MSG_WAITALL)
            if not part:
                raise EOFError
            self._outer_pid = _CREDENTIALS.unpack(control[0][2])[0]
            data += part
        return data


def _as_buffer(argument: Any) -> memoryview | None:
    """The memory whose address ctypes would pass for this argument, if it would pass one."""
    if isinstance(argument, bytes):
        return memoryview(argument)
    target = argument if isinstance(argument, C.Array) else getattr(argument, "_obj", None)
    if target is None:
        return None
    return memoryview((C.c_char * C.sizeof(target)).from_buffer(target)).cast("B")


def _hang_up(connection: socket.socket) -> None:
    """Wait for the agent to close its end."""
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(_HANG_UP_SECONDS)
        connection.recv(1)
