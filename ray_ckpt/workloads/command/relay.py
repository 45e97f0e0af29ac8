"""Publishes the command's port: copies bytes both ways, in any protocol.

It runs in the owner, which outlives the command, so a slow client still gets a last response.
"""

import errno
import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import limits
from ray_ckpt.threads import Group
from ray_ckpt.workloads.command.exchanges import Exchanges
from ray_ckpt.workloads.command.upstream import Upstream

_BUFFER = 256 << 10
_RESET = struct.pack("ii", 1, 0)  # SO_LINGER for no time


class _End:
    """One of the two sockets of a connection."""

    __slots__ = ("events", "is_server", "other", "reads", "seen", "sock", "unsent", "was_reset")
    other: "_End"

    def __init__(self, sock: socket.socket, is_server: bool, seen: Exchanges) -> None:
        self.sock, self.is_server, self.seen = sock, is_server, seen
        self.unsent = memoryview(b"")  # read from the other end, and not yet taken by this one
        self.reads, self.was_reset, self.events = True, False, 0


class Relay:
    """Takes over the bound `listeners`, and accepts until the command ends."""

    def __init__(self, listeners: list[socket.socket], upstream: Upstream, tree: Tree) -> None:
        self._upstream, self._exit_fd = upstream, os.dup(tree.exit_fd)
        self._listeners = {sock.fileno(): sock for sock in listeners}
        self._ends: dict[int, _End] = {}
        self._buffer = memoryview(bytearray(_BUFFER))
        self._epoll = select.epoll()
        self._retry_at = 0.0  # of accepting, after running out of descriptors
        self._lock = threading.Condition()  # the thread holds it while it does not poll
        self._is_paused = False
        self._parked: list[socket.socket] = []  # clients that were between requests at a pause
        limits.allow_files(1 << 20)  # two for each connection
        for sock in listeners:
            if sock.family != socket.AF_UNIX:  # accepted sockets inherit these
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setblocking(False)
            sock.listen(4096)
            self._epoll.register(sock, select.EPOLLIN)
        self._epoll.register(self._exit_fd, select.EPOLLIN)
        # A server that nobody can reach must end, so that it is replaced.
        self._thread = Group("ray-ckpt-relay", on_error=lambda _: tree.sandbox.kill())
        self._thread.spawn(self._run)

    def drain(self, seconds: float) -> None:
        """After the command has ended, wait until the clients have been sent all that it wrote."""
        self._thread.wait(seconds)
        self._thread.raise_error()

    def pause(self, timeout: float | None) -> int:
        """Make new requests wait. Returns how many connections are still busy after `timeout`."""
        with self._lock:
            self._is_paused = True
            self._watch_listeners()
            self._park_idle()
            self._lock.wait_for(lambda: not self._ends, timeout)
            return len(self._ends) // 2

    def proceed(self) -> None:
        with self._lock:
            self._is_paused = False
            self._watch_listeners()
            while self._parked:
                self._connect(self._parked.pop())

    def _run(self) -> None:
        with self._epoll:
            while self._listeners or self._ends:
                ready = self._epoll.poll(0.1 if self._retry_at else -1)
                with self._lock:
                    self._handle(ready)

    def _handle(self, ready: list[tuple[int, int]]) -> None:
        for fd, events in ready:
            if end := self._ends.get(fd):
                self._transfer(end, events)
        # Last, or a new socket could get the number, and the events, of a closed one.
        for fd, _ in ready:
            if fd == self._exit_fd:
                self._stop_accepting()
            elif fd in self._listeners and not self._is_paused:
                self._accept(self._listeners[fd])
        if self._retry_at and time.monotonic() > self._retry_at:
            self._retry_at = 0.0
            self._watch_listeners()
        if self._is_paused:
            self._park_idle()
            self._lock.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                self._retry_at = time.monotonic() + 0.1  # clients wait in the backlog
                self._watch_listeners()
        else:
            self._connect(client)

    def _connect(self, client: socket.socket) -> None:
        upstream, seen = self._upstream, Exchanges()
        try:
            server = upstream.new_socket(_is_remote(client))
        except (OSError, CheckpointError):
            return _reset(client)
        front, back = _End(client, False, seen), _End(server, True, seen)
        front.other, back.other = back, front
        for end in (front, back):
            end.sock.setblocking(False)
            self._ends[end.sock.fileno()] = end
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.connect_ex((upstream.host, upstream.port)) not in (0, errno.EINPROGRESS):
            return self._close(front, reset=True)
        self._transfer(front, select.EPOLLIN)  # its first bytes are often there already

    def _transfer(self, end: _End, events: int) -> None:
        try:
            if end.unsent and events & ~select.EPOLLIN:
                self._send(end, end.unsent)
            if end.reads and not end.other.unsent and events & ~select.EPOLLOUT:
                self._receive(end)
        except OSError:
            return self._close(end, reset=True)
        server = end if end.is_server else end.other
        # Once the command has ended, an idle client is not waited for.
        if not server.reads and not (server.other.reads and self._listeners):
            return self._close(end, reset=False)
        self._watch(end)
        self._watch(end.other)

    def _receive(self, end: _End) -> None:
        try:
            size = end.sock.recv_into(self._buffer)
        except BlockingIOError:
            return
        if size:
            end.seen.saw(self._buffer[:size], end.is_server)
            self._send(end.other, self._buffer[:size])
        elif end.was_reset:
            raise ConnectionResetError
        else:
            end.reads = False
            with suppress(OSError):  # if it was reset, reading from it will tell
                end.other.sock.shutdown(socket.SHUT_WR)

    def _send(self, end: _End, data: memoryview) -> None:
        try:
            rest = data[end.sock.send(data) :]
        except BlockingIOError:
            rest = data
        except OSError:
            if not end.reads:
                raise
            # It may have answered before it closed, as a server does to refuse a large upload.
            end.was_reset, end.other.reads, rest = True, False, data[:0]
        end.unsent = memoryview(bytes(rest)) if data.obj is self._buffer.obj else rest

    def _watch(self, end: _End) -> None:
        """Nothing is read from one end while the other has not taken the last read."""
        events = select.EPOLLIN if end.reads and not end.other.unsent else 0
        events |= select.EPOLLOUT if end.unsent else 0
        if events == end.events:
            return
        if not events:  # epoll would still report a hang-up, over and over
            self._epoll.unregister(end.sock)
        elif end.events:
            self._epoll.modify(end.sock, events)
        else:
            self._epoll.register(end.sock, events)
        end.events = events

    def _close(self, end: _End, reset: bool) -> None:
        """A failure is passed on as one, so that a cut response cannot pass for a whole one."""
        for each in (end, end.other):
            self._forget(each)
            if reset:
                _reset(each.sock)
            each.sock.close()

    def _forget(self, end: _End) -> None:
        del self._ends[end.sock.fileno()]
        if end.events:
            self._epoll.unregister(end.sock)

    def _park_idle(self) -> None:
        """The server would close a quiet connection, and so refuse a request that waits on it."""
        for client in [end for end in self._ends.values() if not end.is_server]:
            server = client.other
            if client.seen.is_http and not server.reads:
                self._close(client, reset=False)  # only the client has yet to notice the end
            elif client.reads and client.seen.is_idle and not (client.unsent or server.unsent):
                self._forget(client)
                self._forget(server)
                server.sock.close()
                self._parked.append(client.sock)

    def _watch_listeners(self) -> None:
        for sock in self._listeners.values():
            self._epoll.modify(sock, 0 if self._is_paused or self._retry_at else select.EPOLLIN)

    def _stop_accepting(self) -> None:
        self._epoll.unregister(self._exit_fd)
        os.close(self._exit_fd)
        self._exit_fd = -1
        while self._listeners:
            self._listeners.popitem()[1].close()
        while self._parked:
            self._parked.pop().close()
        for server in [end for end in self._ends.values() if end.is_server]:
            self._transfer(server, 0)


def _is_remote(client: socket.socket) -> bool:
    if client.family == socket.AF_UNIX:
        return True  # the gateway, whose own clients may be anywhere
    host = client.getpeername()[0]
    return not host.startswith("127.") and host != "::1"


def _reset(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
    sock.close()
