"""Keeps the idle connections of Python's sqlite3 usable in a restored copy.

A restore opens each database file again by its path. On another node that file has another inode,
so SQLite thinks that it was replaced and refuses to write to it. SQLite has no call to accept the
new file, so we overwrite the inode number in its private unixInodeInfo structure. The capture first
checks that the number is where we expect it.
"""

import ctypes as C
import gc
import os
import sys
from contextlib import suppress
from typing import Any

# Each process lists its databases in this file, with "-PID" added. sandbox/resources.py reads it.
LIST = f"{os.environ.get('RAY_CKPT_RUN_DIR')}/databases"
_FILE_POINTER = 7  # SQLITE_FCNTL_FILE_POINTER
_RESET_SINCE = (3, 35)  # the first version with PRAGMA writable_schema=RESET
_connections: list[tuple[Any, bytes]] = []


class _UnixFile(C.Structure):
    _fields_ = (("methods", C.c_void_p), ("vfs", C.c_void_p), ("id", C.POINTER(C.c_uint64 * 2)))


def list_databases() -> None:
    """Before a dump, tell the owner which open files `adopt_databases` can take care of."""
    module = sys.modules.get("_sqlite3")
    if not module or module.threadsafety != 3 or _library() is None:
        return
    _connections.clear()
    for connection in gc.get_objects():
        if issubclass(type(connection), module.Connection) and (db := _handle(connection)):
            path = _library().sqlite3_db_filename(db, b"main")
            with suppress(OSError):
                if path and (file_id := _file_id(db)) and tuple(file_id) == _stat(path):
                    _connections.append((connection, path))
    with open(f"{LIST}-{os.getpid()}", "wb") as file:
        file.write(b"\0".join(path for _, path in _connections))


def adopt_databases() -> None:
    """After a restore, make SQLite accept each file, and drop the pages and schema it cached."""
    while _connections:
        connection, path = _connections.pop()
        if (db := _handle(connection)) and (file_id := _file_id(db)):
            file_id[:] = _stat(path)
            _library().sqlite3_db_release_memory(db)
            _library().sqlite3_exec(db, b"PRAGMA writable_schema=RESET", None, None, None)


def _library() -> Any:
    """Return SQLite's C library, or None if it lacks what we need."""
    module = sys.modules["_sqlite3"]
    library = C.CDLL(getattr(module, "__file__", None))
    is_recent = tuple(map(int, module.sqlite_version.split("."))) >= _RESET_SINCE
    if not (is_recent and hasattr(library, "sqlite3_file_control")):
        return None
    library.sqlite3_db_filename.restype = C.c_char_p
    return library


def _handle(connection: object) -> C.c_void_p:
    """Return the `sqlite3 *` that is a Connection's first field. It is null after `close`."""
    return C.c_void_p(C.c_void_p.from_address(id(connection) + object.__basicsize__).value)


def _file_id(db: C.c_void_p) -> Any:
    """Return SQLite's own, writable record of the file's device and inode.

    It is None unless the connection uses SQLite's ordinary file access, the "unix" VFS.
    """
    library = _library()
    file = C.POINTER(_UnixFile)()
    library.sqlite3_vfs_find.restype = C.c_void_p
    if library.sqlite3_file_control(db, b"main", _FILE_POINTER, C.byref(file)) or not file:
        return None
    is_ordinary = file[0].methods and file[0].vfs == library.sqlite3_vfs_find(b"unix")
    return file[0].id[0] if is_ordinary and file[0].id else None


def _stat(path: bytes) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
