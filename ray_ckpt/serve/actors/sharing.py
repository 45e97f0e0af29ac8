"""Shares memory with an actor's engine, so that large arrays do not cross a socket.

The engine maps the node's object store, as a Ray worker does. An argument that Ray has put there
reaches the user's code without a copy, and so does a part of it that comes back in the result.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from ray_ckpt.errors import CheckpointError
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import libc
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.codec import Packed
from ray_ckpt.rpc.link import Link
from ray_ckpt.rpc.shared_memory import ENGINES_OUTBOX, FOREIGN, OWNERS_OUTBOX, SharedMemory
from ray_ckpt.serve.inside.actor_runner import map_region
from ray_ckpt.serve.internals import ray_actors

_OUTBOX_BYTES = 64 << 30  # This is address space. Only the pages in use take RAM.
# A worker maps the object store when it first reads from it, so the first calls may be too early.
_LOOKS_FOR_OBJECT_STORE = 100


class Sharing:
    """Whatever cannot be mapped, as under a limit on address space, only costs copies."""

    def __init__(self, tree: Tree, link: Link) -> None:
        self._tree = tree
        self._memory = SharedMemory(OWNERS_OUTBOX)
        self._lock = threading.Lock()
        self._looks_left = _LOOKS_FOR_OBJECT_STORE
        link.share(self._memory)
        with suppress(OSError, CheckpointError):
            self._add_outbox(OWNERS_OUTBOX)
            self._add_outbox(ENGINES_OUTBOX)

    def stage(self, request: Packed) -> Packed:
        if not request.buffers:
            return request
        if self._looks_left > 0:
            with self._lock, suppress(CheckpointError):
                self._add_object_store()
        return self._memory.stage(request, writable_too=False)

    def _add_outbox(self, number: int) -> None:
        """The reader maps it first, since the writer uses an outbox as soon as it has it."""
        fd = libc.memfd_create("ray-ckpt-outbox")
        try:
            size = _OUTBOX_BYTES
            os.ftruncate(fd, size)
            if number == ENGINES_OUTBOX:
                self._memory.map(number, fd, 0, size)
            self._tree.main.call(map_region, number, 0, size, Fds([fd]))
            if number == OWNERS_OUTBOX:
                self._memory.map(number, fd, 0, size)
        finally:
            os.close(fd)

    def _add_object_store(self) -> None:
        self._looks_left -= 1
        if self._looks_left >= 0 and (store := ray_actors.open_object_store()):
            self._looks_left = 0
            try:
                self._tree.main.call(map_region, FOREIGN, store.offset, store.size, Fds([store.fd]))
            finally:
                os.close(store.fd)
            self._memory.adopt(FOREIGN, store.address, store.size)
