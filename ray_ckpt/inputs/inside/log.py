"""Appends this process's events to the log that native/trace also writes, and installs hooks."""

from __future__ import annotations

import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER_VARIABLE = "RAY_CKPT_TRACE"
# `struct record` of native/trace/log.c: event, file type, the lengths of three strings, inode,
# size, ctime, device, mode, flags, PID and time. The strings follow it.
HEADER = struct.Struct("<cBHHHQQQQIIQQ")
# From recorder.py: it started; a top-level module was looked for; a folder was searched for a
# module; the next listing of a folder is for an import, or for package metadata.
STARTED, IMPORTED, SEARCHED, FOR_IMPORT, FOR_METADATA = b"P", b"I", b"F", b"i", b"m"
# Reads of a variable, a field of a settings class or a fact. OWN_ means by the user's code.
VARIABLE, OWN_VARIABLE, SETTING, FACT, OWN_FACT = b"E", b"e", b"s", b"f", b"g"
REWRITTEN = b"v"  # from environment.py: a variable was set to the value that it already had
# From environment.py: who scanned; a constant in that code; the hub's client read its token.
SCANNED, WORD, HUB_TOKEN = b"n", b"o", b"t"
# From recorder.py, and never written to the log: a restored copy started a child process, or read
# the environment past os.environ and getenv, while it still had the variables of the capture.
EXPOSED = b"y"
KEPT_PATH, KEPT_NAME, USED_HOST_NAME = b"k", b"l", b"p"  # from kept.py
PICKLED_SOURCE = b"u"  # from kept.py: the file that defined code which came in a pickle
# The verdicts of necessity.py, which explains them.
NEEDED, OPTIONAL, USED_BY_LIBRARY, LISTED_BY_USER, CERTAIN = b"1", b"2", b"3", b"4", b"5"
REQUEST_BEGAN, REQUEST_ENDED, REVISION, FETCHED = b"h", b"j", b"r", b"x"  # from http_requests.py

folder: str | None = None  # the log's folder, or None when this process is not recording
_logged: set[tuple[bytes, str, str]] = set()
_originals: list[tuple[Any, str, Any]] = []


def write(event: bytes, name: str, base: str = "", *, once: bool = True) -> None:
    """Append an event. If that fails, leave a folder named "lost", so that the capture fails."""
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
    """Replace an attribute of `owner` until the recording ends."""
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, replacement)


def has(event: bytes, name: str) -> bool:
    return (event, name, "") in _logged


def logged() -> set[tuple[bytes, str, str]]:
    """The kind, name and base of each event since `forget_logged`, even if the log is gone."""
    return _logged.copy()


def forget_logged() -> None:
    _logged.clear()


def end() -> None:
    global folder
    folder = None
    while _originals:
        setattr(*_originals.pop())
    forget_logged()


class Watched:
    """Wraps a function, and calls `note` with the same arguments before each call.

    It is an object because a Python function would become a method if a class stored it.
    """

    def __init__(self, original: Any, note: Any) -> None:
        self.__wrapped__ = original
        self._note = note
        self.__name__ = self.__qualname__ = original.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if folder:
            self._note(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self.__wrapped__, "__call__")
