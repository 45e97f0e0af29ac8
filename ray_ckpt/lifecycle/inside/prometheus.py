"""Gives each copy its own files in PROMETHEUS_MULTIPROC_DIR.

prometheus_client names them by PID, which all copies share. It has no public way to change that
once it is imported, so we reach the variables of its MultiProcessValue function.
"""

import os
import sys
from contextlib import suppress
from types import CellType
from typing import Any

_values: list[tuple[Any, float, float]] = []  # what initialisation has counted


def close_files() -> None:
    """Before a dump. The copies take over the counts, so the files go."""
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
    if not (cells := _cells()):
        return
    identify, suffix = cells["process_identifier"].cell_contents, os.urandom(6).hex()
    cells["process_identifier"].cell_contents = lambda: f"{identify()}-{suffix}"
    while _values:
        metric, value, timestamp = _values.pop()
        metric.set(value, timestamp)


def _cells() -> dict[str, CellType]:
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
    return os.path.isdir(folder) and os.stat(folder).st_dev == os.stat("/dev/shm").st_dev
