"""Finds the servers that initialisation took data from. A check cannot see that data change."""

import ipaddress
import os
import re

from ray_ckpt.inputs import events
from ray_ckpt.inputs.events import Log
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.programs import Programs
from ray_ckpt.node import kernel
from ray_ckpt.snapshot.launch import RUN_DIR, Launch

# Sockets of the system and the driver, which serve no content, and those of the engine's owner.
_SYSTEM_SOCKETS = (
    rf"(/var)?/run/(systemd|nscd|dbus|nvidia)|/var/lib/sss/|/tmp/nvidia|/dev/(?!shm/)|{RUN_DIR}/"
)
_HUB_DOWNLOADER = "/hf_xet/"  # the native library that fetches large files for the hub's client
_PACKETS_OF_A_REQUEST = 3  # an idle interface sends one or two packets, to answer ARP requests


def servers(log: Log, launch: Launch) -> list[str]:
    """The servers that the engine connected to, other than its own and the Hugging Face hub."""
    own = {_port_or_path(event.name) for event in log.network if event.what == events.LISTENED}
    own.update(launch.host_ports)
    found = set(log.names[python_log.FETCHED])
    accounted_for: set[tuple[int, int]] = set()  # the threads that are in a hub or exempt request
    for event in log.network:
        if event.what == python_log.REQUEST_BEGAN:
            accounted_for.add((event.pid, int(event.name)))
        elif event.what == python_log.REQUEST_ENDED:
            accounted_for.discard((event.pid, int(event.name)))
        elif event.what == events.CONNECTED:
            # native/trace/sockets.c describes addresses: "r" is remote and "u" a Unix socket.
            is_own = event.name[0] != "r" and _port_or_path(event.name) in own
            is_system = event.name[0] == "u" and re.match(_SYSTEM_SOCKETS, event.name[1:])
            is_hub = (event.pid, event.inode) in accounted_for or _HUB_DOWNLOADER in event.target
            if not (is_own or is_system or is_hub):
                found.add(_shown(event.name))
    return sorted(found)


def unseen_servers(log: Log, programs: Programs, sent_packets: int | None) -> list[str]:
    """Describe the static and Go programs that may have connected to a server unrecorded.

    In a private network, `sent_packets` shows whether anything did. Otherwise the signs are a read
    of the DNS settings, or Go's code for connecting.
    """
    if sent_packets is not None:
        suspects = programs.opaque if sent_packets >= _PACKETS_OF_A_REQUEST else []
    else:
        resolver = log.paths.get(os.path.realpath("/etc/resolv.conf"))
        suspects = programs.opaque if resolver and resolver.events else programs.dialers()
    return [f"whichever server {path} may have asked" for path in suspects]


def sent_packets(pid: int) -> int:
    """How many IPv4 packets have left the network namespace of a process."""
    sent = 0
    for line in kernel.read(f"/proc/{pid}/net/dev").splitlines()[2:]:
        name, _, counters = line.strip().partition(":")
        if name != "lo":
            # IPv6 neighbour discovery sends packets by itself, so those are subtracted.
            ipv6 = kernel.read(f"/proc/{pid}/net/dev_snmp6/{name}")
            neighbour_discovery = re.search(r"Icmp6OutMsgs\s+(\d+)", ipv6)
            sent += int(counters.split()[9])
            sent -= int(neighbour_discovery[1]) if neighbour_discovery else 0
    return sent


def _port_or_path(address: str) -> int | str:
    """The port or the socket's path in an address that native/trace/sockets.c logged."""
    return address[1:] if address[0] == "u" else int(address[1:5], 16)


def _shown(address: str) -> str:
    if address[0] == "u":
        return f"the socket {address[1:]}"
    host = ipaddress.ip_address(bytes.fromhex(address[5:]))
    port = _port_or_path(address)
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
