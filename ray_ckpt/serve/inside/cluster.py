"""Stands in for Serve's controller in an engine. The owner answers some calls; the rest raise."""

from __future__ import annotations

from typing import Any, NoReturn

from ray_ckpt.serve.inside.bridge import Bridge
from ray_ckpt.serve.inside.context import ReplicaView
from ray_ckpt.serve.inside.handles import Handles
from ray_ckpt.serve.inside.worker import Worker
from ray_ckpt.serve.internals import ray_patches
from ray_ckpt.serve.services import Services

_FIX = "Do this in another deployment, and call that through a DeploymentHandle."


class Client:
    """Replaces Serve's client of its controller. It has the methods that a replica uses."""

    def __init__(self, bridge: Bridge, handles: Handles, replica: ReplicaView) -> None:
        self._bridge = bridge
        self._handles = handles
        self._routing_info: Any = None
        self._worker = Worker(bridge, replica, _FIX)
        ray_patches.replace_client(self, get_app_handle=self._get_app_handle)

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

    def _get_app_handle(self, name: str) -> Any:
        return self._handles.make(self._bridge.call(Services.on_find_app, name), name)

    def __getattr__(self, name: str) -> NoReturn:
        self._worker.refuse()
