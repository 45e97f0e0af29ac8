"""Remembers a failed capture on this node, so that a burst of replicas does not repeat it."""

import os

import msgspec

from ray_ckpt import settings
from ray_ckpt.errors import NotCapturable
from ray_ckpt.inputs.check import check
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start
from ray_ckpt.node import notes


class _Failure(msgspec.Struct):
    reason: str
    inputs: bytes  # MessagePack, as in a manifest


def remember(start: Start, reason: str, inputs: Inputs | None) -> None:
    """Without `inputs`, only time ends it."""
    text = reason.encode(errors="backslashreplace").decode()
    failure = _Failure(text, msgspec.msgpack.encode(inputs))
    notes.remember(_topic(start), msgspec.json.encode(failure).decode(), RETRY_SECONDS)


def forget(start: Start) -> None:
    notes.remember(_topic(start), "", 0)


def refuse_to_repeat(start: Start) -> None:
    """Raises NotCapturable if a capture failed lately, and nothing that it read has changed."""
    try:
        failure = msgspec.json.decode(notes.recall(_topic(start)) or "", type=_Failure)
        inputs = msgspec.msgpack.decode(failure.inputs, type=Inputs | None)
    except msgspec.DecodeError:
        return
    if inputs and check(inputs, start.launch):
        return
    when = "when its code or another input changes, or " if inputs else ""
    raise NotCapturable(
        f"{failure.reason} (That was a short while ago. It is tried again {when}within "
        f"{RETRY_SECONDS // 60} minutes. To try now, remove "
        f"{os.path.join(settings.cache_dir(), 'memory')}.)"
    )


def _topic(start: Start) -> str:
    return f"capture {start.key}"
