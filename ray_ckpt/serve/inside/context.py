"""`serve.get_replica_context()` in an engine."""

from __future__ import annotations

import sys
from typing import Any

from ray_ckpt.inputs.facts import OF_REPLICA
from ray_ckpt.inputs.inside import log
from ray_ckpt.serve.internals import ray_patches

# What replicas differ in on purpose, as when each loads its own shard.
PLACEMENT = frozenset({"rank", "gang_context"})
# These are inputs if initialisation reads them: fields of the context, and Ray's getters.
FIELDS = ("replica_id", "replica_tag", "app_name", "deployment", "world_size", "code_version")
GETTERS = ("get_node_id", "get_actor_id", "get_worker_id", "get_gpu_ids", "get_accelerator_ids")
_WATCHED = PLACEMENT.union(FIELDS, GETTERS)


class Replica:
    """Holds one context object, changed in place, so that a reference to it stays current."""

    def __init__(self) -> None:
        self.read = set[str]()  # the fields that the user's code has looked at
        note_read = self.note_read

        class ReplicaContext(ray_patches.context_class()):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                note_read(name)
                return super().__getattribute__(name)

        self.context: Any = ReplicaContext.__new__(ReplicaContext)
        self.context.servable_object = self.context._handle_registration_callback = None
        self.tags: set[str] = set()  # every replica that this engine has been

    def note_read(self, name: str) -> None:
        """To be called by the very function that the reader calls."""
        if name in _WATCHED and log.folder:
            reader = str(sys._getframe(2).f_globals.get("__name__"))
            if not reader.startswith(("ray.", "ray_ckpt.")):
                self.read.add(name)
                log.write(log.OWN_FACT, OF_REPLICA + name.removeprefix("get_"))

    def update(self, state: dict[str, Any]) -> None:
        vars(self.context).update(state)
        self.tags.add(self.context.replica_tag)
        ray_patches.install_context(self.context)
