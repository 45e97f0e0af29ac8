"""The engine's main program. The owner calls `connect` and `disconnect` through the agent."""

from __future__ import annotations

import asyncio
import importlib
import os
import socket
import sys
from typing import TYPE_CHECKING

from ray_ckpt.engine.threads import Threads

if TYPE_CHECKING:
    from ray_ckpt.engine.host import Host

_threads = Threads()
_host: Host | None = None
_sockets: list[socket.socket] = []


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
    if _host is None:
        sys.path[:] = [*sys_path, *(entry for entry in sys.path if entry not in sys_path)]
        os.register_at_fork(after_in_child=_drop_sockets)
        module, _, name = host.partition(":")
        _host = getattr(importlib.import_module(module), name)(_threads)
    else:
        sys.path.extend([entry for entry in sys_path if entry not in sys.path])
    assert _host is not None
    asyncio.run_coroutine_threadsafe(_host.attach(_sockets), _host.loop).result()


def disconnect() -> None:
    if _host is not None:
        asyncio.run_coroutine_threadsafe(_host.detach(), _host.loop).result()


def _drop_sockets() -> None:
    # A forked child would keep the connection open, and that cannot be part of a snapshot.
    for sock in _sockets:
        sock.close()
