"""The engine's main program. The owner calls `connect` and `disconnect` through the agent."""

from __future__ import annotations

import asyncio
import importlib
import os
import socket
import sys
from typing import TYPE_CHECKING

from ray_ckpt.engine import boot
from ray_ckpt.engine.threads import Threads

if TYPE_CHECKING:
    from ray_ckpt.engine.host import Host

_threads = Threads()
_host: Host | None = None
_sockets: list[socket.socket] = []
_owners_path: list[str] = []


def main() -> None:
    _threads.lend_main_thread()


def running() -> bool:
    """Whether this process is an engine."""
    return _host is not None


def connect(host: str, sys_path: list[str], *, fds: list[int]) -> None:
    global _host
    _sockets[:] = [socket.socket(fileno=fd) for fd in fds]
    for sock in _sockets:
        sock.set_inheritable(False)
    _follow_path(sys_path)
    if _host is None:
        os.register_at_fork(after_in_child=_drop_sockets)
        module, _, name = host.partition(":")
        _host = getattr(importlib.import_module(module), name)(_threads)
    assert _host is not None
    asyncio.run_coroutine_threadsafe(_host.attach(_sockets), _host.loop).result()


def disconnect() -> None:
    if _host is not None:
        asyncio.run_coroutine_threadsafe(_host.detach(), _host.loop).result()


def _follow_path(path: list[str]) -> None:
    """Put today's owner's entries where the last one's were, among those that the user added."""
    if path == _owners_path:
        return
    at = next((at for at, entry in enumerate(sys.path) if entry in _owners_path), 0)
    rest = [entry for entry in sys.path[at:] if entry not in (*_owners_path, *path, boot.FOLDER)]
    # The first entry is the script's folder, and a later one may have a sitecustomize of its own.
    sys.path[at:] = [*path[:1], boot.FOLDER, *path[1:], *rest]
    _owners_path[:] = path
    sys.path_importer_cache.clear()


def _drop_sockets() -> None:
    # A forked child would keep the connection open, and that cannot be part of a snapshot.
    for sock in _sockets:
        sock.close()
