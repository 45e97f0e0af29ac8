"""The engine's main program. The owner calls `connect` and `disconnect` through the agent."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from typing import TYPE_CHECKING

from ray_ckpt.lifecycle.inside import boot
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.python.inside.thread_pool import ThreadPool

if TYPE_CHECKING:
    from ray_ckpt.workloads.python.inside.runner import Runner

_threads = ThreadPool()
_runner: Runner | None = None
_sockets: list[socket.socket] = []
_owners_path: list[str] = []


def main() -> None:
    _threads.run_on_main_thread()


def running() -> bool:
    """Whether this process is an engine."""
    return _runner is not None


def connect(runner: str, sys_path: list[str], fds: Fds) -> None:
    global _runner
    _sockets[:] = [socket.socket(fileno=os.dup(fd)) for fd in fds]
    _follow_path(sys_path)
    if _runner is None:
        os.register_at_fork(after_in_child=_drop_sockets)
        _runner = calls.find(runner)(_threads)
    assert _runner is not None
    asyncio.run_coroutine_threadsafe(_runner.attach(_sockets), _runner.loop).result()


def disconnect() -> None:
    if _runner is not None:
        asyncio.run_coroutine_threadsafe(_runner.detach(), _runner.loop).result()


def _follow_path(path: list[str]) -> None:
    """Put this owner's entries where the previous owner's were, among those that the user added."""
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
