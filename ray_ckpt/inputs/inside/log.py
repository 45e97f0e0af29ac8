"""Appends this process's events to the log that native/trace writes too."""

from __future__ import annotations

import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER_VARIABLE = "RAY_CKPT_TRACE"
# As in native/trace/log.c: event, type, three lengths; inode, size, ctime, device; mode, flags;
# pid, time.
HEADER = struct.Struct("<cBHHHQQQQIIQQ")
STARTED, IMPORTED, SEARCHED, FOR_IMPORT, FOR_METADATA = b"P", b"I", b"F", b"i", b"m"
VARIABLE, OWN_VARIABLE, SETTING, FACT, OWN_FACT = b"E", b"e", b"s", b"f", b"g"
SCANNED, WORD, HUB_TOKEN = b"n", b"o", b"t"  # environment.py
KEPT_PATH, KEPT_NAME, USED_HOST_NAME = b"k", b"l", b"p"  # kept.py
# The verdicts of necessity.py.
NEEDED, OPTIONAL, USED_BY_LIBRARY, LISTED_BY_USER, CERTAIN = b"1", b"2", b"3", b"4", b"5"
REQUEST_BEGAN, REQUEST_ENDED, REVISION, FETCHED = b"h", b"j", b"r", b"x"  # http_requests.py

folder: str | None = None  # while recording
_logged: set[tuple[bytes, str, str]] = set()
_originals: list[tuple[Any, str, Any]] = []


def write(event: bytes, name: str, base: str = "", *, once: bool = True) -> None:
    current = folder
    if not current or (event, name, base) in _logged:
        return
    if once:
        _logged.add((event, name, base))
    first, second = (text.encode(errors="surrogateescape")[:4096] for text in (base, name))
    record = HEADER.pack(event, 0, len(first), len(second), *[0] * 7, os.getpid(), 0)
    record += first + second
    try:
        fd = os.open(f"{current}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            whole = os.write(fd, record) == len(record)
        finally:
            os.close(fd)
    except OSError:
        whole = False
    if not whole:
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.mkdir(f"{current}/lost")
        except OSError:
            pass  # reported before, or the recording has ended


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Until `end`."""
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, replacement)


def has(event: bytes, name: str) -> bool:
    return (event, name, "") in _logged


def forget_logged() -> None:
    _logged.clear()


def end() -> None:
    global folder
    folder = None
    while _originals:
        setattr(*_originals.pop())
    forget_logged()


class Watched:
    """A function that first tells `note` of each call.

    An object, because a Python function would turn into a method where a class keeps it.
    """

    def __init__(self, original: Any, note: Any) -> None:
        self.__wrapped__, self._note = original, note
        self.__name__ = self.__qualname__ = original.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if folder:
            self._note(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.__wrapped__, "__call__")
