"""Gives a private network the address from which the owner connects for remote clients."""

import fcntl
import socket
import struct

# Servers trust clients on loopback, so a client from another host is given this source address.
REMOTE_CLIENT = "169.254.3.1"
_SET_ADDRESS, _SET_NETMASK = 0x8916, 0x891C  # SIOCSIFADDR and SIOCSIFNETMASK


def add_remote_client_address() -> None:
    with socket.socket() as sock:
        for request, address in ((_SET_ADDRESS, REMOTE_CLIENT), (_SET_NETMASK, "255.255.255.255")):
            packed = socket.inet_aton(address)
            fcntl.ioctl(sock, request, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, packed))
