"""The owner's side of a @checkpointable class's engine, under Serve or in a plain actor."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from typing import Any

import msgspec

from ray_ckpt.errors import ConfigError, from_plain
from ray_ckpt.inputs.key import identity
from ray_ckpt.rpc.codec import Packed, Unopened
from ray_ckpt.serve import services
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.internals import ray_classes, ray_worker
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.python.workload import ClassWorkload


class BlueprintWorkload(ClassWorkload):
    can_suspend = False
    # The second socket carries the engine's calls to Ray, even while the user's loop is busy.
    sockets = 2
    host: str  # the part of Ray that runs the class, for the lookup key

    def __init__(
        self,
        blueprint: Blueprint,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(blueprint.name, args, kwargs, loop)
        self.codec = ray_classes.codec()
        self.services = services.Services()
        self._blueprint = blueprint

    @abstractmethod
    def describe_replica(self) -> dict[str, str]:
        """Return the facts about this replica that are inputs if initialisation reads them."""

    def launch(self) -> Launch:
        launch = super().launch()
        return msgspec.structs.replace(
            launch,
            # Child processes of the engine must not start a cluster of their own either.
            env=launch.env | {"RAY_ENABLE_AUTO_CONNECT": "0"},
            roots=ray_worker.roots(),
            replica=self.describe_replica(),
        )

    def identity(self) -> dict[str, str]:
        described = self._blueprint.identity
        if not isinstance(described, dict):
            raise from_plain(described)
        arguments = identity.describe_arguments(None, self.args, self.kwargs)
        return {**described, **arguments, "host": self.host}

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
