"""Expiring notes in the node cache, such as a recent failure that may be specific to this node."""

import hashlib
import os
import re
import time
from contextlib import suppress

import msgspec

from ray_ckpt import settings
from ray_ckpt.errors import StoreError
from ray_ckpt.node import private


class _Note(msgspec.Struct):
    reason: str
    since: float
    seconds: float


def remember(topic: str, reason: str, seconds: float) -> None:
    """Save a note for `seconds`. Never raises: a lost note only causes an earlier retry."""
    note = _Note(reason.encode(errors="backslashreplace").decode(), time.time(), seconds)
    with suppress(OSError, StoreError):
        path = _path(topic)
        folder = os.path.dirname(path)
        private.make_folder(folder)
        private.write_file(path, msgspec.msgpack.encode(note))
        for name in os.listdir(folder):
            if re.fullmatch("[0-9a-f]{32}", name) and _read(os.path.join(folder, name)) is None:
                os.unlink(os.path.join(folder, name))


def recall(topic: str) -> str | None:
    try:
        return _read(_path(topic))
    except StoreError:
        return None


def _path(topic: str) -> str:
    cache = settings.cache_dir()
    private.check_cache(cache)
    name = hashlib.sha256(topic.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(cache, "memory", name)


def _read(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            note = msgspec.msgpack.decode(file.read(), type=_Note)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    # A clock that was set back must not make a note last longer.
    return note.reason if abs(time.time() - note.since) < note.seconds else None
