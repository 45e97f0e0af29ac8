"""Notes: small facts that this node remembers between starts, such as a recent failure.

Each note is a file in the node cache. It has a topic, by which it is found, and it expires.
"""

import hashlib
import marshal
import os
import re
import time
from contextlib import suppress
from typing import Any

from ray_ckpt import settings
from ray_ckpt.errors import StoreError
from ray_ckpt.node import private

DAY = 86400
MONTH = 30 * DAY


def folder() -> str:
    return os.path.join(settings.cache_dir(), "notes")


def remember(topic: str, content: Any, seconds: float) -> None:
    """Keep `content`, which is text or other plain data, for `seconds`. Delete expired notes.

    This never raises, because a lost note only makes a later start repeat some work.
    """
    with suppress(OSError, StoreError):
        path = _path(topic)
        private.make_folder(folder())
        # Notes use marshal, which can also store a file name that is not valid UTF-8.
        private.write_file(path, marshal.dumps((content, time.time(), seconds)))
        for entry in os.scandir(folder()):
            if re.fullmatch("[0-9a-f]{32}", entry.name) and _read(entry.path) is None:
                os.unlink(entry.path)


def forget(topic: str) -> None:
    with suppress(OSError, StoreError):
        os.unlink(_path(topic))


def recall(topic: str) -> Any:
    """Return the content of the note on `topic`, or None if there is none.

    Notes outlast an upgrade, so a topic must be renamed when the form of its content changes.
    """
    try:
        return _read(_path(topic))
    except StoreError:
        return None


def _path(topic: str) -> str:
    private.check_cache(settings.cache_dir())
    name = hashlib.sha256(topic.encode(errors="backslashreplace")).hexdigest()[:32]
    return os.path.join(folder(), name)


def _read(path: str) -> Any:
    """Return a note's content, or None if the note is absent, unreadable or expired."""
    with suppress(OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
        content, since, seconds = marshal.loads(file.read())
        # With abs(), a clock that was set back does not make a note last longer.
        if abs(time.time() - since) < seconds:
            return content
    return None
