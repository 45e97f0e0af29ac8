"""A TCP relay from the public address to a command's own port. It works for any protocol.

It runs in the process that started the command. That process outlives the command, so a slow client
still gets a last response.
"""

import errno
import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import limits
from ray_ckpt.threads import Group
from ray_ckpt.workloads.command import probes
from ray_ckpt.workloads.command.exchanges import Exchanges
from ray_ckpt.workloads.command.upstream import Upstream

_BUFFER = 256 << 10
_RESET = struct.pack("ii", 1, 0)  # with this SO_LINGER, closing a socket resets its connection


@dataclass(slots=True, eq=False)
class _End:
    """One of the two sockets of a connection."""

    sock: socket.socket
    is_server: bool
    exchanges: Exchanges
    other: "_End" = field(init=False)
    # Data that was read from the other end, and is not yet written to this one.
    unsent: memoryview = field(default_factory=lambda: memoryview(b""))
    reads: bool = True  # false once no more is to be read from this socket
    was_reset: bool = False
    events: int = 0  # the events that epoll is watching for


class Relay:
    """Takes over the bound `listeners`, and accepts until the command ends."""

    def __init__(self, listeners: list[socket.socket], upstream: Upstream, tree: Tree) -> None:
        self._upstream = upstream
        self._exit_fd = os.dup(tree.exit_fd)
        self._listeners = {sock.fileno(): sock for sock in listeners}
        self._ends: dict[int, _End] = {}
        self._buffer = memoryview(bytearray(_BUFFER))
        self._epoll = select.epoll()
        self._retry_at = 0.0  # when to accept again, after running out of file descriptors
        self._lock = threading.Condition()  # the relay's thread holds it except while it polls
        self._is_paused = False
        self._waiting: dict[int, socket.socket] = {}  # the clients that wait for a pause to end
        limits.allow_files(1 << 20)  # each connection needs two file descriptors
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
        # If the relay fails, nobody can reach the command. Kill it, so that it is replaced.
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
            self._disconnect_idle()
            self._lock.wait_for(lambda: not self._ends, timeout)
            return len(self._ends) // 2

    def unpause(self) -> None:
        with self._lock:
            self._is_paused = False
            for fd in list(self._waiting):
                self._connect(self._stop_waiting(fd))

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
            elif fd in self._waiting and probes.answer_if_probe(self._waiting[fd]):
                self._stop_waiting(fd).close()
        # Accept last. Otherwise a new socket could reuse the descriptor of one that was just
        # closed, and be given that one's events.
        for fd, _ in ready:
            if fd == self._exit_fd:
                self._stop_accepting()
            elif fd in self._listeners:
                self._accept(self._listeners[fd])
        if self._retry_at and time.monotonic() > self._retry_at:
            self._retry_at = 0.0
            self._watch_listeners()
        if self._is_paused:
            self._disconnect_idle()
            self._lock.notify_all()

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                self._retry_at = time.monotonic() + 0.1  # clients wait in the backlog
                self._watch_listeners()
            return
        if self._is_paused:
            self._make_wait(client)
        else:
            self._connect(client)

    def _make_wait(self, client: socket.socket) -> None:
        self._waiting[client.fileno()] = client
        # Edge-triggered, because a request that is not a probe stays unread until the pause ends.
        self._epoll.register(client, select.EPOLLIN | select.EPOLLET)

    def _stop_waiting(self, fd: int) -> socket.socket:
        self._epoll.unregister(fd)
        return self._waiting.pop(fd)

    def _connect(self, client: socket.socket) -> None:
        upstream = self._upstream
        exchanges = Exchanges()
        try:
            server = upstream.new_socket(_is_remote(client))
        except (OSError, CheckpointError):
            return _reset(client)
        front = _End(client, False, exchanges)
        back = _End(server, True, exchanges)
        front.other, back.other = back, front
        for end in (front, back):
            end.sock.setblocking(False)
            self._ends[end.sock.fileno()] = end
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if server.connect_ex((upstream.host, upstream.port)) not in (0, errno.EINPROGRESS):
            return self._close(front, reset=True)
        self._transfer(front, select.EPOLLIN)  # the client's first bytes have often arrived

    def _transfer(self, end: _End, events: int) -> None:
        try:
            if end.unsent and events & ~select.EPOLLIN:
                self._send(end, end.unsent)
            if end.reads and not end.other.unsent and events & ~select.EPOLLOUT:
                self._receive(end)
        except OSError:
            return self._close(end, reset=True)
        server = end if end.is_server else end.other
        # The server has nothing more to send. Keep the connection only if the client may still
        # send, and the command still runs, which it does as long as we have listeners.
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
            end.exchanges.saw(self._buffer[:size], end.is_server)
            self._send(end.other, self._buffer[:size])
        elif end.was_reset:
            raise ConnectionResetError
        else:
            end.reads = False
            with suppress(OSError):  # if the other socket was reset, its next read reports that
                end.other.sock.shutdown(socket.SHUT_WR)

    def _send(self, end: _End, data: memoryview) -> None:
        try:
            rest = data[end.sock.send(data) :]
        except BlockingIOError:
            rest = data
        except OSError:
            if not end.reads:
                raise
            # The peer may have answered before it closed, as a server does to refuse a large
            # upload. So stop sending to it, but go on reading from it.
            end.was_reset = True
            end.other.reads = False
            rest = data[:0]
        # The next read overwrites our shared buffer, so copy what is still unsent out of it.
        end.unsent = memoryview(bytes(rest)) if data.obj is self._buffer.obj else rest

    def _watch(self, end: _End) -> None:
        """Updates epoll. An end is not read while its previous data still waits to be sent on."""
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
        """Closes both ends. A failure resets them, so a cut response does not look whole."""
        for each in (end, end.other):
            self._forget(each)
            if reset:
                _reset(each.sock)
            each.sock.close()

    def _forget(self, end: _End) -> None:
        del self._ends[end.sock.fileno()]
        if end.events:
            self._epoll.unregister(end.sock)

    def _disconnect_idle(self) -> None:
        """Closes the server's end of each idle connection, and keeps the client's for `unpause`.

        If that end stayed open, the server could close it as idle when the pause ends, and so drop
        a request that had been waiting on it.
        """
        for client in [end for end in self._ends.values() if not end.is_server]:
            server = client.other
            if client.exchanges.is_http and not server.reads:
                self._close(client, reset=False)  # only the client has yet to notice the end
            elif client.reads and client.exchanges.is_idle and not (client.unsent or server.unsent):
                self._forget(client)
                self._forget(server)
                server.sock.close()
                self._make_wait(client.sock)

    def _watch_listeners(self) -> None:
        for sock in self._listeners.values():
            self._epoll.modify(sock, 0 if self._retry_at else select.EPOLLIN)

    def _stop_accepting(self) -> None:
        self._epoll.unregister(self._exit_fd)
        os.close(self._exit_fd)
        self._exit_fd = -1
        while self._listeners:
            self._listeners.popitem()[1].close()
        for fd in list(self._waiting):
            self._stop_waiting(fd).close()
        for server in [end for end in self._ends.values() if end.is_server]:
            self._transfer(server, 0)


def _is_remote(client: socket.socket) -> bool:
    if client.family == socket.AF_UNIX:
        return True  # this client is the gateway, whose own clients may be anywhere
    host = client.getpeername()[0]
    return not host.startswith("127.") and host != "::1"


def _reset(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
    sock.close()
