"""What the shell needs from the Ray worker that it runs in."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import ray
from ray import serve

from ray_ckpt.serve.internals.ray_context import replica_context
from ray_ckpt.serve.internals.ray_names import NAMES, find, get, optional

_STAYS_IN_THE_REPLICA = ("servable_object", "_handle_registration_callback")


def in_replica() -> bool:
    """False in Serve's local testing mode, and wherever else there is no Ray worker."""
    return bool(ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@functools.cache
def run_on_main_loop(wanted: Callable[[Any], bool]) -> None:
    """Give the `wanted` classes what RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 gives all."""
    if not (wrapper := optional(NAMES["CallableWrapper"])):
        return
    construct, flag = wrapper.__init__, "run_user_code_in_separate_thread"

    @functools.wraps(construct)
    def choosing(self: Any, *args: Any, **kwargs: Any) -> None:
        if args and kwargs.get(flag) and wanted(args[0]):
            kwargs[flag] = False
        construct(self, *args, **kwargs)

    wrapper.__init__ = choosing


def replica_state(context: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(context).items() if k not in _STAYS_IN_THE_REPLICA}


def autoscaling_config() -> Any:
    config = getattr(serve.get_replica_context(), "_deployment_config", None)
    return getattr(config, "autoscaling_config", None)


def stuck_after() -> float:
    """For how many seconds Serve lets the user's event loop be blocked; 0 is for ever."""
    seconds = getattr(get("constants"), "USER_HEALTH_CHECK_PROBE_TIMEOUT_S", 300)
    return float(seconds * getattr(get("constants"), "USER_HEALTH_CHECK_PROBE_MAX_FAIL", 3))


def runtime_resources() -> str | None:
    """The folder of `working_dir`, `py_modules` and `pip`. It moves when the cluster restarts."""
    node = optional("ray._private.worker:_global_node")
    folder = node.get_runtime_env_dir_path() if hasattr(node, "get_runtime_env_dir_path") else None
    return folder if folder and os.path.isdir(folder) else None


def roots() -> dict[str, str]:
    folder = runtime_resources()
    return {"ray": folder} if folder else {}


def identify_handles(own_app: str) -> None:
    """Give handles an identity in which their application's name is no part, if it is ours."""

    def identity(handle: Any) -> Any:
        app = None if handle.app_name == own_app else handle.app_name
        return handle.deployment_name, app, dataclasses.asdict(handle.handle_options)

    get("HandleBase").__ray_ckpt_identity__ = identity


def make_handle(name: str, app: str, prefer_local: bool) -> Any:
    handle = find("ray.serve.handle:DeploymentHandle")(name, app)
    handle._init(_prefer_local_routing=prefer_local)
    return handle


def check_deployment(name: str, app: str, must_exist: bool) -> None:
    """Also tells Serve that this replica calls that deployment."""
    serve.get_deployment_handle(name, app, _check_exists=must_exist)


def push_routing_info(info: Any) -> None:
    info = dataclasses.replace(info, replica_id=replica_context().replica_id)
    get("client")().record_request_routing_info(info)


def advertise_models(names: list[str]) -> None:
    """Have Serve's multiplexing prefer this replica for these models."""
    make = find("ray.serve._private.common:RequestRoutingInfo")
    push_routing_info(make(replica_id=None, multiplexed_model_ids=names))


def adopt_asgi_app(shell: Any, app: Any) -> None:
    """The lifespan runs in the engine, so the shell's has nothing to do."""

    async def started() -> None:
        pass

    shell._asgi_app, shell._run_asgi_lifespan_startup = app, started
