"""Keeps a note of a failed capture, so that the next replicas on this node do not repeat it."""

import msgspec

from ray_ckpt import errors
from ray_ckpt.errors import CheckpointError, NotCapturable
from ray_ckpt.inputs.check import check
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start
from ray_ckpt.node import notes


def remember(start: Start, failure: CheckpointError, inputs: Inputs | None) -> None:
    """The note applies until it expires, or until one of the `inputs` changes."""
    note = {"failure": failure.to_plain(), "inputs": msgspec.msgpack.encode(inputs)}
    notes.remember(_topic(start), note, _retry_seconds(start))


def forget(start: Start) -> None:
    notes.forget(_topic(start))


def refuse_to_repeat(start: Start) -> None:
    """Raise NotCapturable if a capture failed recently and none of its inputs has changed."""
    if not (note := notes.recall(_topic(start))):
        return
    failure = errors.from_plain(note["failure"])
    try:
        inputs = msgspec.msgpack.decode(note["inputs"], type=Inputs | None)
    except msgspec.DecodeError:
        return
    if inputs and check(inputs, start.launch):
        return
    on_change = "when its code or another input changes, or " if inputs else ""
    retry = f"To try again now, remove {notes.folder()}."
    wait = "a day" if _retry_seconds(start) == notes.DAY else f"{RETRY_SECONDS // 60} minutes"
    raise NotCapturable(
        f"{failure.problem} (That was a short while ago. It is tried again {on_change}within "
        f"{wait}.)",
        fix=lambda front_end: f"{failure.fix_for(front_end)} {retry}".lstrip(),
    )


def _retry_seconds(start: Start) -> int:
    """For a workload that is slowed for snapshots, each failed capture costs a second start."""
    return notes.DAY if start.workload.is_slowed_for_snapshots else RETRY_SECONDS


def _topic(start: Start) -> str:
    return f"capture {start.key}"
