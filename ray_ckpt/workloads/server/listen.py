"""The public sockets. They are bound at once and listen only when the server is ready."""

import errno
import os
import socket

from ray_ckpt.errors import ConfigError

LOOPBACK = "127.0.0.1"


class CannotBind(ConfigError):
    """The address is taken, or is not this host's."""


def bind(host: str, port: int, fix: str = "Change --host or --port.") -> list[socket.socket]:
    """Bind one socket for each address of `host`, as asyncio does. An error ends with `fix`."""
    sockets: list[socket.socket] = []
    try:
        if not 0 <= port <= 0xFFFF:  # getaddrinfo would wrap it around
            raise OSError("a port is a number from 0 to 65535")
        # Given a str, getaddrinfo imports the IDNA tables, which would slow a restore.
        name = host.encode() if host.isascii() else host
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
        address_text = f"{host}:{port}" if host else f"port {port}"
        raise CannotBind(f"Cannot listen on {address_text}: {why}.", fix=fix) from None
    return sockets


def adopt(fd: int) -> socket.socket:
    """Duplicate a socket from `bind`, and let a later launch reuse its port after we exit."""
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
        # Try without SO_REUSEADDR first. With it, a second launch could bind the same port for as
        # long as we do not listen.
        try:
            sock.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)  # only an earlier server's closed connections may be using it
    except OSError:
        sock.close()
        raise
    return sock
