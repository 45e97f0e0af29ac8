"""Keeps psutil's `Process` objects usable in a restored copy.

Such a handle identifies a process by its PID and its start time, and a restore changes the time.
psutil would then say that the process has ended, and refuse to signal it. BentoML could not stop
its workers, and SGLang's scheduler could not end the server after a failure.
"""

import sys
from contextlib import suppress
from typing import Any

from ray_ckpt.lifecycle.inside.seed_origins import tracked_objects

_handles: list[Any] = []


def list_handles() -> None:
    """Before a dump, remember the handles whose processes are running."""
    _handles.clear()
    psutil: Any = sys.modules.get("psutil")
    if not hasattr(psutil, "Process"):
        return
    for handle in tracked_objects():
        if issubclass(type(handle), psutil.Process):
            # A handle that another thread is still constructing lacks some attributes.
            with suppress(psutil.Error, AttributeError):
                if handle == psutil.Process(handle.pid):
                    _handles.append(handle)


def renew_handles() -> None:
    """After a restore, make each handle read its process's start time again."""
    while _handles:
        psutil = sys.modules["psutil"]
        handle = _handles.pop()
        old_hash = hash(handle)  # it may be in a set, or be the key of a dictionary
        with suppress(psutil.Error):
            psutil.Process.__init__(handle, handle.pid)
        handle._hash = old_hash
