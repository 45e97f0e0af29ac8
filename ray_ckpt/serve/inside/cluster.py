"""Stands in for the Ray cluster in an engine. The owner answers some calls; the rest raise."""

from __future__ import annotations

import os
import traceback
from typing import Any, NoReturn

import ray

from ray_ckpt.errors import Unsupported
from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import ReplicaView
from ray_ckpt.serve.inside.handles import Handles
from ray_ckpt.serve.internals import ray_patches
from ray_ckpt.serve.services import Services

_NOT_THE_USERS_FILES = (os.path.dirname(ray.__file__) + os.sep, __file__)


def refuse(*_: Any, **__: Any) -> NoReturn:
    """Raise an error that quotes the line of the user's code that tried to use Ray."""
    frames = [
        frame
        for frame in traceback.extract_stack()
        if not frame.filename.startswith(_NOT_THE_USERS_FILES)
    ]
    raise Unsupported(
        f"`{frames[-1].line or 'This call'}` needs a connection to Ray, which a @checkpointable "
        "class does not have: tasks, actors and object references cannot be used in it.",
        fix="Do this in another deployment, and call that through a DeploymentHandle.",
    )


class Client:
    """Replaces Serve's client of its controller. It has the methods that a replica uses."""

    def __init__(self, bridge: Bridge, handles: Handles, replica: ReplicaView) -> None:
        self._bridge = bridge
        self._handles = handles
        self._replica = replica
        self._routing_info: Any = None
        ray_patches.replace_cluster(
            refuse,
            self,
            get_app_handle=self._get_app_handle,
            get_gpu_ids=self._get_gpu_ids,
            get_runtime_context=lambda: _RuntimeContext(bridge, replica),
        )

    def get_handle(self, name: str, app: str, check_exists: bool = True, **_: Any) -> Any:
        self._bridge.call(Services.on_find_deployment, name, app, check_exists)
        return self._handles.make(name, app)

    def record_request_routing_info(self, info: Any) -> None:
        self._routing_info = info
        self.announce_models()

    def announce_models(self) -> None:
        """Tell Serve which multiplexed models are loaded.

        A restored copy has to do so again, for the models that were loaded before the capture.
        """
        if self._routing_info is not None:
            self._bridge.notify(Services.on_routing, self._routing_info)

    def _get_gpu_ids(self) -> Any:
        self._replica.note_read("get_gpu_ids")
        return self._bridge.call(Services.on_runtime, "get_gpu_ids", ())

    def _get_app_handle(self, name: str) -> Any:
        return self._handles.make(self._bridge.call(Services.on_find_app, name), name)

    def __getattr__(self, name: str) -> NoReturn:
        refuse()


class _RuntimeContext:
    """Replaces the result of `ray.get_runtime_context()`, and asks the owner for each value."""

    def __init__(self, bridge: Bridge, replica: ReplicaView) -> None:
        self._bridge = bridge
        self._replica = replica

    def __getattr__(self, name: str) -> Any:
        if name in ("current_actor", "worker"):
            refuse()
        self._replica.note_read(name)
        if isinstance(getattr(ray.runtime_context.RuntimeContext, name), property):
            return self._bridge.call(Services.on_runtime, name, ())
        return lambda *args: self._bridge.call(Services.on_runtime, name, args)
