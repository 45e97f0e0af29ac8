"""Turns off ray-ckpt's own transfers in this process, to measure the driver and CRIU alone."""

from ray_ckpt.criu import pages
from ray_ckpt.gpu import devices


def stock() -> None:
    """Let the driver save all GPU memory, and CRIU all other memory.

    The lookup key does not record this, so keep such snapshots in a store of their own.
    """
    devices.preload = lambda env: []
    pages.split = lambda folder, sink: []
