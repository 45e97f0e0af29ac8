"""The public sockets. They are bound at once and listen only when the server is ready."""

import errno
import os
import socket

from ray_ckpt.errors import ConfigError

LOOPBACK = "127.0.0.1"


class CannotBind(ConfigError):
    """The address is taken, or is not this host's."""


def bind(host: str, port: int) -> list[socket.socket]:
    """One socket for each address of `host`, as asyncio makes them."""
    sockets: list[socket.socket] = []
    try:
        if not 0 <= port <= 0xFFFF:  # getaddrinfo would wrap it around
            raise OSError("a port is a number from 0 to 65535")
        name = host.encode() if host.isascii() else host  # a str makes it import the IDNA tables
        found = socket.getaddrinfo(name or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
        absent = None
        for family, kind, protocol, _, address in dict.fromkeys(found):
            try:
                sockets.append(_bound(family, kind, protocol, address))
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
                absent = error  # "localhost" also names ::1 where IPv6 is off
        if absent and not sockets:
            raise absent
    except (OSError, UnicodeError) as error:
        for sock in sockets:
            sock.close()
        why = getattr(error, "strerror", None) or error
        raise CannotBind(
            f"Cannot listen on {host}:{port}: {why}. Change --host or --port."
        ) from None
    return sockets


def adopt(fd: int) -> socket.socket:
    """A copy of one of `bind`'s sockets, whose closed connections will not block a later bind."""
    sock = socket.socket(fileno=os.dup(fd))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return sock


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _bound(family: int, kind: int, protocol: int, address: tuple[object, ...]) -> socket.socket:
    sock = socket.socket(family, kind, protocol)
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        try:
            sock.bind(address)  # with SO_REUSEADDR, a second launch could bind until we listen
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)  # it may be only an earlier server's closed connections
    except OSError:
        sock.close()
        raise
    return sock
