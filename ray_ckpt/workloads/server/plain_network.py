"""Keeps downloads working for a plain server that runs in a private network."""

from contextlib import closing

import msgspec

from ray_ckpt.errors import Unsupported
from ray_ckpt.sandbox.client import Sandbox
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.server.plan import loopback_ports

_ADDRESS_VARIABLES = ("hf_endpoint", "http_proxy", "https_proxy", "all_proxy")


def with_host_ports(launch: Launch) -> Launch:
    """Keep a hub mirror or a proxy on the host's loopback within reach."""
    addresses = [value for name, value in launch.env.items() if name.lower() in _ADDRESS_VARIABLES]
    return msgspec.structs.replace(launch, host_ports=loopback_ports(addresses))


def private_reaches_outside() -> bool:
    """Try a private network, since pasta can be installed and still fail on this node."""
    try:
        with closing(Sandbox(isolated=True, private_network=True)) as sandbox:
            return sandbox.network_problem() is None
    except Unsupported:
        return False
