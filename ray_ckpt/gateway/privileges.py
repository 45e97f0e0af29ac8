"""Finds out whether this node can make snapshots, for /status."""

from contextlib import closing

from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError
from ray_ckpt.sandbox.client import Sandbox

COST_OF_NO_SNAPSHOTS = (
    "Without snapshots, each start is a cold one. Models still sleep, wake and swap on the GPU, "
    "but each keeps a copy of all its weights in RAM. Commands also get no private network, so "
    "each needs a port of its own, and a gateway that has API keys refuses to run them."
)


def why_no_snapshots() -> str | None:
    """Says what is missing and what that costs, or returns None if nothing is missing."""
    try:
        with closing(Sandbox(isolated=True)) as sandbox:
            sandbox.wait_until_ready()
        criu.checked_version(criu.find())
    except CheckpointError as error:
        problem = str(error)
        return f"{problem[0].upper()}{problem[1:]} {COST_OF_NO_SNAPSHOTS}"
    return None
