"""Turns ray-ckpt's own mechanisms off in this process, to measure what it is compared with."""

from ray_ckpt.criu import pages
from ray_ckpt.gpu import devices


def stock() -> None:
    """The driver and CRIU move everything. The key does not say so: use a store of its own."""
    devices.preload = lambda env: []
    pages.split = lambda folder, sink: []
