"""Inside each Python process: records what the preloaded library cannot see or tell apart.

That is reads of os.environ, and what the import system looks for. Standard library only.
"""

from __future__ import annotations

import _frozen_importlib_external as _external
import os
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

FOLDER_VARIABLE = "RAY_CKPT_TRACE"
# As in native/trace/log.c: event, type, three lengths, inode, size, ctime, pid, time.
HEADER = struct.Struct("<cBHHHQQQQQ")
STARTED, IMPORTED, SEARCHED, FOR_IMPORT, FOR_METADATA = b"P", b"I", b"F", b"i", b"m"
VARIABLE, OWN_VARIABLE = b"E", b"e"

_METADATA_READERS = ("importlib.metadata", "importlib_metadata", "pkg_resources")
_folder: str | None = None
_logged: set[tuple[bytes, str, str]] = set()
_enumerated: dict[int, object] = {}
_originals: list[tuple[Any, str, Any]] = []


def start() -> None:
    """Begin to record, if this process belongs to a capture that has not ended."""
    global _folder
    folder = os.environ.get(FOLDER_VARIABLE)
    if _folder or not folder or not os.path.isdir(folder):
        return
    _folder = folder
    _log(STARTED, "")
    for name, module in list(sys.modules.items()):
        if "." not in name and getattr(getattr(module, "__spec__", None), "has_location", False):
            _log(IMPORTED, name)
    _watch_environment()
    _watch_imports()


def stop() -> list[bytes]:
    """End recording in this process. Returns the libraries that it has loaded."""
    global _folder
    if _folder:
        _log_settings()
    _folder = None
    while _originals:
        owner, name, original = _originals.pop()
        setattr(owner, name, original)
    _logged.clear()
    _enumerated.clear()
    os.environ.pop(FOLDER_VARIABLE, None)
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.rstrip(b"\n").split(None, 5) for line in maps]
    return sorted({row[5] for row in rows if len(row) == 6 and b"x" in row[1]})


def _log(event: bytes, name: str, base: str = "", *, once: bool = True) -> None:
    folder = _folder
    if not folder or (event, name, base) in _logged:
        return
    if once:
        _logged.add((event, name, base))
    first, second = (text.encode(errors="surrogateescape")[:4096] for text in (base, name))
    record = HEADER.pack(event, 0, len(first), len(second), 0, 0, 0, 0, os.getpid(), 0)
    record += first + second
    try:
        fd = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            whole = os.write(fd, record) == len(record)
        finally:
            os.close(fd)
    except OSError:
        whole = False
    if not whole:
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.mkdir(f"{folder}/lost")
        except OSError:
            pass  # reported before, or the recording has ended


def _replace(owner: Any, name: str, replacement: Any) -> None:
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, replacement)


def _caller() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _watch_environment() -> None:
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__

    # Every way to copy the environment asks for the very key objects that iteration gave it.
    def __iter__(self: Any) -> Iterator[Any]:
        for key in iterate(self):
            if _folder and len(key) > 1:  # shorter ones are shared with every literal
                _enumerated[id(key)] = key
            yield key

    def __getitem__(self: Any, key: Any) -> Any:
        if _enumerated.pop(id(key), None) is None and isinstance(key, str | bytes):
            name = os.fsdecode(key)
            mine = name.startswith("RAY_") and not f"{_caller()}.".startswith(("ray.", "ray_ckpt."))
            _log(OWN_VARIABLE if mine else VARIABLE, name)
        return get(self, key)

    _replace(environ, "__iter__", __iter__)
    _replace(environ, "__getitem__", __getitem__)


def _watch_imports() -> None:
    finder: Any = _external.FileFinder
    find, fill = finder.find_spec, finder._fill_cache

    def find_spec(self: Any, fullname: str, target: Any = None) -> Any:
        package, _, name = fullname.rpartition(".")
        if not package:
            _log(IMPORTED, name)
        _log(SEARCHED, name, self.path)
        return find(self, fullname, target)

    def _fill_cache(self: Any) -> None:
        _log(FOR_IMPORT, self.path, once=False)
        fill(self)

    _replace(finder, "find_spec", find_spec)
    _replace(finder, "_fill_cache", _fill_cache)
    _replace(os, "listdir", _ListDir(os.listdir))
    os.supports_fd.add(os.listdir)


class _ListDir:
    """os.listdir, telling when it only looks for installed distributions.

    An object, because a function would turn into a method where a class keeps it.
    """

    __name__ = __qualname__ = "listdir"

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original

    def __call__(self, path: Any = None) -> Any:
        if _folder and isinstance(path, str) and _caller().startswith(_METADATA_READERS):
            _log(FOR_METADATA, path, once=False)
        return self.__wrapped__(path)

    def __reduce__(self) -> Any:
        return getattr, (self.__wrapped__, "__call__")


def _log_settings() -> None:
    """pydantic-settings reads a copy of the environment, but its models name what they take."""
    base = getattr(sys.modules.get("pydantic_settings"), "BaseSettings", None)
    models = base.__subclasses__() if base else []
    while models:
        model = models.pop()
        models += model.__subclasses__()
        prefix = model.model_config.get("env_prefix", "")
        for field, info in model.model_fields.items():
            aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
            for name in [prefix + field, *(alias for alias in aliases if isinstance(alias, str))]:
                present = [key for key in os.environ if key.lower().startswith(name.lower())]
                for spelling in (name, name.upper(), *present):
                    _log(OWN_VARIABLE, spelling)
