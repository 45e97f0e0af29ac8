"""Provides `serve.get_replica_context()` in an engine, and records what is read from it."""

from __future__ import annotations

import sys
from typing import Any

from ray_ckpt.inputs.facts import OF_REPLICA
from ray_ckpt.inputs.inside import log
from ray_ckpt.serve.internals import ray_patches

# Replicas differ in these on purpose, for example so that each loads its own shard. If
# initialisation reads one, the engine cannot be captured.
PLACEMENT = frozenset({"rank", "gang_context"})
# These fields of the context, and these functions of Ray, are inputs if initialisation uses them.
FIELDS = ("replica_id", "replica_tag", "app_name", "deployment", "world_size", "code_version")
GETTERS = ("get_node_id", "get_actor_id", "get_worker_id", "get_gpu_ids", "get_accelerator_ids")
_WATCHED = PLACEMENT.union(FIELDS, GETTERS)


class ReplicaView:
    """The engine's view of its Serve replica.

    There is only one context object, which is updated in place. So a reference to it that the
    user's code took before the capture is still right in a copy.
    """

    def __init__(self) -> None:
        self.read = set[str]()  # the fields that the user's code has looked at
        note_read = self.note_read

        class ReplicaContext(ray_patches.context_class()):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                note_read(name)
                return super().__getattribute__(name)

        self.context: Any = ReplicaContext.__new__(ReplicaContext)
        self.context.servable_object = self.context._handle_registration_callback = None
        # The tags of all the replicas that this engine has served, before and after a restore.
        self.tags: set[str] = set()

    def note_read(self, name: str) -> None:
        """Record that the user's code read this name, if that happens during initialisation.

        Call this directly from the function that the reader called: it looks two frames up.
        """
        if name in _WATCHED and log.folder:
            reader = str(sys._getframe(2).f_globals.get("__name__"))
            if not reader.startswith(("ray.", "ray_ckpt.")):
                self.read.add(name)
                log.write(log.OWN_FACT, OF_REPLICA + name.removeprefix("get_"))

    def update(self, state: dict[str, Any]) -> None:
        vars(self.context).update(state)
        self.tags.add(self.context.replica_tag)
        ray_patches.install_context(self.context)
