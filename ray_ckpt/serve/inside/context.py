"""`serve.get_replica_context()` in an engine."""

from __future__ import annotations

import sys
from typing import Any

from ray_ckpt.serve import internals

# What replicas differ in on purpose, as when each loads its own shard.
PLACEMENT = frozenset({"rank", "gang_context"})
IDENTITY = frozenset({"replica_id", "replica_tag", "app_name", "deployment"})
_WATCHED = PLACEMENT | IDENTITY


class Replica:
    """Holds one context object, changed in place, so that a reference to it stays current."""

    def __init__(self) -> None:
        read = self.read = set[str]()  # the fields that the user's code has looked at

        class ReplicaContext(internals.context_class()):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                if name in _WATCHED and name not in read:
                    reader = str(sys._getframe(1).f_globals.get("__name__"))
                    if not reader.startswith(("ray.", "ray_ckpt.")):
                        read.add(name)
                return super().__getattribute__(name)

        self.context: Any = ReplicaContext.__new__(ReplicaContext)
        self.context.servable_object = self.context._handle_registration_callback = None
        self.tags: set[str] = set()  # every replica that this engine has been

    def become(self, state: dict[str, Any]) -> None:
        vars(self.context).update(state)
        self.tags.add(self.context.replica_tag)
        internals.install_context(self.context)
