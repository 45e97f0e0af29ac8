"""Stands in for the Ray worker in an engine. The owner answers some calls; the rest raise."""

from __future__ import annotations

import asyncio
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import ray

from ray_ckpt.errors import Unsupported
from ray_ckpt.inputs.facts import OF_REPLICA
from ray_ckpt.inputs.inside import log
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.internals import ray_patches
from ray_ckpt.serve.services import Services

# These functions of Ray are inputs if initialisation calls them.
GETTERS = ("get_node_id", "get_actor_id", "get_worker_id", "get_gpu_ids", "get_accelerator_ids")
_NOT_THE_USERS_FILES = (os.path.dirname(ray.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class NeedsRay(Unsupported):
    """The user's code, or a value for it, needs a connection to Ray."""


class Reads:
    """Records what the user's code asks about its Ray worker during initialisation."""

    def __init__(self, is_watched: Callable[[str], bool]) -> None:
        self.read = set[str]()  # the watched names that the user's code has looked at
        self._is_watched = is_watched

    def note_read(self, name: str) -> None:
        """Record that the user's code read this name, if that happens during initialisation.

        Call this directly from the function that the reader called: it looks two frames up.
        """
        if log.folder and self._is_watched(name):
            reader = str(sys._getframe(2).f_globals.get("__name__"))
            if not reader.startswith(("ray.", "ray_ckpt.")):
                self.read.add(name)
                log.write(log.OWN_FACT, OF_REPLICA + name.removeprefix("get_"))


class Worker:
    """Replaces the functions of Ray that need a worker, as soon as it is made."""

    def __init__(self, bridge: Bridge, reads: Reads, fix: str, refused: tuple[str, ...] = ()):
        """`fix` is the advice in a refusal. `refused` has more names of the runtime context."""
        self.refusal: NeedsRay | None = None  # the first error that `refuse` raised
        self.bridge = bridge
        self.reads = reads
        self.refused = ("current_actor", "worker", *refused)
        self._fix = fix
        ray_patches.replace_cluster(
            self.refuse,
            get_gpu_ids=self._get_gpu_ids,
            get_runtime_context=lambda: _RuntimeContext(self),
        )

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Raise an error that quotes the line of the user's code that tried to use Ray."""
        stack = traceback.extract_stack()
        frames = [frame for frame in stack if not frame.filename.startswith(_NOT_THE_USERS_FILES)]
        error = NeedsRay(
            f"`{frames[-1].line or 'This call'}` needs a connection to Ray, which a "
            "@checkpointable class does not have: tasks, actors and object references cannot be "
            "used in it.",
            fix=self._fix,
        )
        self.refusal = self.refusal or error.restated(error.problem)
        raise error

    def _get_gpu_ids(self) -> Any:
        self.reads.note_read("get_gpu_ids")
        return self.bridge.call(Services.on_runtime, "get_gpu_ids", ())


class _RuntimeContext:
    """Replaces the result of `ray.get_runtime_context()`, and asks the owner for each value."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, name: str) -> Any:
        worker = self._worker
        if name in worker.refused:
            worker.refuse()
        found = getattr(ray.runtime_context.RuntimeContext, name)
        worker.reads.note_read(name)
        if isinstance(found, property):
            return worker.bridge.call(Services.on_runtime, name, ())
        return lambda *args: worker.bridge.call(Services.on_runtime, name, args)


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop  # as Ray's workers do
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
