"""Provides `serve.get_replica_context()` in an engine, and records what is read from it."""

from __future__ import annotations

from typing import Any

from ray_ckpt.serve.inside.worker import GETTERS, Reads
from ray_ckpt.serve.internals import ray_patches

# Replicas differ in these on purpose, for example so that each loads its own shard. If
# initialisation reads one, the engine cannot be captured.
PLACEMENT = frozenset({"rank", "gang_context"})
# These fields of the context are inputs if initialisation reads them.
FIELDS = ("replica_id", "replica_tag", "app_name", "deployment", "world_size", "code_version")
_WATCHED = PLACEMENT.union(FIELDS, GETTERS)


class ReplicaView(Reads):
    """The engine's view of its Serve replica.

    There is only one context object, which is updated in place. So a reference to it that the
    user's code took before the capture is still right in a copy.
    """

    def __init__(self) -> None:
        super().__init__(_WATCHED.__contains__)
        note_read = self.note_read

        class ReplicaContext(ray_patches.context_class()):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                note_read(name)
                return super().__getattribute__(name)

        self.context: Any = ReplicaContext.__new__(ReplicaContext)
        self.context.servable_object = self.context._handle_registration_callback = None
        # The tags of all the replicas that this engine has served, before and after a restore.
        self.tags: set[str] = set()

    def update(self, state: dict[str, Any]) -> None:
        vars(self.context).update(state)
        self.tags.add(self.context.replica_tag)
        ray_patches.install_context(self.context)
