"""The workload of a @checkpointable deployment: the owner's side of its engine."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.serve import services
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.class_workload import BlueprintWorkload
from ray_ckpt.serve.inside.context import FIELDS
from ray_ckpt.serve.inside.runner import ServeRunner
from ray_ckpt.serve.inside.worker import GETTERS
from ray_ckpt.serve.internals import ray_context, ray_worker
from ray_ckpt.serve.surface import Surface


class ServeWorkload(BlueprintWorkload):
    runner = ServeRunner
    host = "Ray Serve"

    def __init__(
        self,
        blueprint: Blueprint,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loop: asyncio.AbstractEventLoop,
        app_name: str,
    ) -> None:
        super().__init__(blueprint, args, kwargs, loop)
        self.surface = Surface(methods={})
        self._context: Any = None
        ray_worker.identify_handles(app_name)
        self.application = app_name

    def describe_replica(self) -> dict[str, str]:
        context = ray_context.replica_context()
        described = {field: str(getattr(context, field, "")) for field in FIELDS}
        return described | services.describe_runtime(GETTERS)

    def sources(self) -> list[str]:
        return [f"the deployment {name}" for name in sorted(services.called)]

    def connected(self) -> None:
        self.ask(ServeRunner.on_replica, *self._replica_update(ray_context.replica_context()))

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        super().activate(tree, info)
        self.surface = self.ask(ServeRunner.on_surface)

    def follow_replica(self) -> None:
        """Send the replica's context to the engine if it has changed.

        Serve makes a new context when the replica's rank or configuration changes.
        """
        if (context := ray_context.replica_context()) is not self._context:
            update = self._replica_update(context)
            self.link.notify(self.link.request(ServeRunner.on_replica, *update))

    def _replica_update(self, context: Any) -> tuple[dict[str, Any], int, bool]:
        """Return the arguments of `on_replica`, and remember which context the engine was sent."""
        self._context = context
        level = logging.getLogger("ray.serve").getEffectiveLevel()
        return ray_worker.replica_state(context), level, ray_context.sync_in_threads()
