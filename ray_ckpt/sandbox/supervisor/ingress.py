"""Lets the owner connect to a server in a private network."""

import fcntl
import socket
import struct

from ray_ckpt.rpc.calls import Fds

# Servers trust clients on loopback, so a client from another host is given this source address.
REMOTE_CLIENT = "169.254.3.1"
_SET_ADDRESS, _SET_NETMASK = 0x8916, 0x891C  # SIOCSIFADDR and SIOCSIFNETMASK


def new_sockets(family: int, count: int) -> Fds:
    """Make sockets for the owner. They stay in this network, whichever process connects them."""
    return Fds(socket.socket(family).detach() for _ in range(count))


def add_remote_client_address() -> None:
    with socket.socket() as sock:
        for request, address in ((_SET_ADDRESS, REMOTE_CLIENT), (_SET_NETMASK, "255.255.255.255")):
            packed = socket.inet_aton(address)
            fcntl.ioctl(sock, request, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, packed))
