"""Gives each copy its own files in PROMETHEUS_MULTIPROC_DIR.

prometheus_client names those files by PID, and all copies have the same PIDs. It has no public way
to change the names once it is imported, so we change the local variables of its MultiProcessValue
function, through their closure cells.
"""

import os
import sys
from contextlib import suppress
from types import CellType
from typing import Any

_values: list[tuple[Any, float, float]] = []  # what initialisation has counted


def close_files() -> None:
    """Before a dump, remember the counts and delete their files. Each copy writes them anew."""
    if not (cells := _cells()):
        return
    with cells["lock"].cell_contents:
        _values[:] = [(it, it._value, it._timestamp) for it in cells["values"].cell_contents]
        files = cells["files"].cell_contents
        while files:
            file = files.popitem()[1]
            file.close()
            with suppress(FileNotFoundError):
                os.unlink(file._fname)
        cells["pid"].cell_contents["value"] = None  # as after a fork: its next use opens new ones


def open_files() -> None:
    """Undo `close_files`, with a random suffix in the names of the new files."""
    if not (cells := _cells()):
        return
    identify = cells["process_identifier"].cell_contents
    suffix = os.urandom(6).hex()
    cells["process_identifier"].cell_contents = lambda: f"{identify()}-{suffix}"
    while _values:
        metric, value, timestamp = _values.pop()
        metric.set(value, timestamp)


def _cells() -> dict[str, CellType]:
    """Return MultiProcessValue's variables by name, or {} if copies would share no files."""
    value_class = getattr(sys.modules.get("prometheus_client.values"), "ValueClass", None)
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR", "")
    if not getattr(value_class, "_multiprocess", False) or _is_private(folder):
        return {}
    functions = (it for it in vars(value_class).values() if getattr(it, "__closure__", None))
    return {
        name: cell
        for function in functions
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
    }


def _is_private(folder: str) -> bool:
    """Whether the folder is in the sandbox's /dev/shm, of which each copy has its own."""
    return os.path.isdir(folder) and os.stat(folder).st_dev == os.stat("/dev/shm").st_dev
