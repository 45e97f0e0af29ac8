"""The workloads of a @checkpointable class in a plain actor, and in Ray Data."""

from __future__ import annotations

import asyncio
import threading
import warnings
from typing import Any

from ray_ckpt.inputs.key import special_types
from ray_ckpt.serve import services
from ray_ckpt.serve.actors.turn import CaptureTurn
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.serve.class_workload import BlueprintWorkload
from ray_ckpt.serve.inside.actor_runner import FACTS, ActorRunner, DataRunner
from ray_ckpt.serve.inside.lanes import Lane
from ray_ckpt.serve.inside.worker import NeedsRay
from ray_ckpt.serve.internals import ray_classes
from ray_ckpt.store.location import Location


class ActorWorkload(BlueprintWorkload):
    """Make it on the thread on which Ray calls `__init__`."""

    runner = ActorRunner
    host = "Ray actor"

    def __init__(
        self,
        blueprint: Blueprint,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(blueprint, args, kwargs, loop)
        self.codec = ray_classes.codec(_refuse_references)
        self.turn = CaptureTurn(blueprint.name)
        self._lock = threading.Lock()
        # The numbers of the lanes that are event loops, and of the others, by the worker's thread.
        self._lanes: dict[bool, dict[int, int]] = {True: {}, False: {}}
        self._home = self.home()

    def home(self) -> Lane:
        """Return the lane for `__init__` and the hooks."""
        return self.lane()

    def lane(self) -> Lane:
        """Return the lane of the calling thread."""
        is_loop = asyncio._get_running_loop() is not None
        numbers = self._lanes[is_loop]
        with self._lock:
            return is_loop, numbers.setdefault(threading.get_ident(), len(numbers))

    def describe_replica(self) -> dict[str, str]:
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own use of an old name
            return services.describe_runtime(FACTS)

    def connected(self) -> None:
        self.ask(ActorRunner.on_home, self._home)

    def wait_to_capture(self, key: str, store: Location) -> bool:
        return self.turn.wait_once(key, store)


class DataWorkload(ActorWorkload):
    runner = DataRunner
    host = "Ray Data"

    def home(self) -> Lane:
        """Leave the main thread free for the first thread that brings a batch.

        Ray Data brings none on the thread of `__init__`, but what `warmup` compiles may belong to
        the thread that it ran on.
        """
        return False, 0


def _refuse_references(value: object) -> Any:
    if special_types.is_remote(value):
        raise NeedsRay(
            f"An argument contains an {type(value).__name__}, which a @checkpointable class cannot "
            "use, since it has no connection to Ray.",
            fix="Pass plain values. Ray fetches an ObjectRef that is itself an actor's argument.",
        )
    return NotImplemented
