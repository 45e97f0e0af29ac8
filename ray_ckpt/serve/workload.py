"""The workload of a @checkpointable deployment: the owner's side of its engine."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import msgspec

from ray_ckpt.errors import ConfigError, from_plain
from ray_ckpt.inputs.key import identity
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.rpc.codec import Packed, Unopened
from ray_ckpt.serve import services
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.inside.context import FIELDS, GETTERS
from ray_ckpt.serve.inside.runner import ServeRunner
from ray_ckpt.serve.internals import ray_classes, ray_context, ray_worker
from ray_ckpt.serve.surface import Surface
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.python.workload import ClassWorkload


class ServeWorkload(ClassWorkload):
    can_suspend = False
    runner = ServeRunner
    # The second socket carries logs, metrics and handle calls, even while the user's loop is busy.
    sockets = 2

    def __init__(
        self,
        blueprint: Blueprint,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loop: asyncio.AbstractEventLoop,
        app_name: str,
    ) -> None:
        super().__init__(blueprint.name, args, kwargs, loop)
        self.codec = ray_classes.codec()
        self.services = services.Services()
        self.surface = Surface(methods={})
        self._blueprint = blueprint
        self._context: Any = None
        ray_worker.identify_handles(app_name)
        self.application = app_name

    def launch(self) -> Launch:
        launch = super().launch()
        return msgspec.structs.replace(
            launch,
            # Child processes of the engine must not start a cluster of their own either.
            env=launch.env | {"RAY_ENABLE_AUTO_CONNECT": "0"},
            roots=ray_worker.roots(),
            replica=_describe_replica(),
        )

    def identity(self) -> dict[str, str]:
        described = self._blueprint.identity
        if not isinstance(described, dict):
            raise from_plain(described)
        arguments = identity.describe_arguments(None, self.args, self.kwargs)
        return {**described, **arguments, "host": "Ray Serve"}

    def definition(self) -> tuple[Packed, dict[str, str]]:
        blueprint = self._blueprint
        try:
            cls = Unopened(blueprint.data, blueprint.buffers)
            packed, ids = self.codec.define((cls, self.args, self.kwargs))
        except Exception as error:
            raise ConfigError(
                f"The arguments of {self.name} cannot be sent to its engine: {error}"
            ) from error
        return packed, {f"argument {name}": ids[name] for name in ids} | blueprint.class_ids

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


def _describe_replica() -> dict[str, str]:
    """Return the facts about this replica that are inputs if initialisation reads them."""
    context = ray_context.replica_context()
    described = {field: str(getattr(context, field, "")) for field in FIELDS}
    for getter in GETTERS:
        described[getter.removeprefix("get_")] = str(services.ask_runtime(getter))
    return described
