"""Remembers that this node has captured and restored several ranks, with right collectives."""

from collections.abc import Mapping

from ray_ckpt.gpu import devices
from ray_ckpt.node import notes


def has_passed(env: Mapping[str, str], ranks: int) -> bool:
    """Whether that has worked here for this many ranks, on the GPUs that `env` makes visible."""
    return bool(notes.recall(_topic(env, ranks)))


def remember_pass(env: Mapping[str, str], ranks: int) -> None:
    notes.remember(_topic(env, ranks), True, 12 * notes.MONTH)


def _topic(env: Mapping[str, str], ranks: int) -> str:
    return f"ranks {ranks} {devices.facts(env)}"
