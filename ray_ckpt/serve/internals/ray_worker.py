"""What a Serve replica of ours needs from the Ray worker that it runs in.

Plain actors import this module too, so it imports Serve only in the functions that use it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import ray

from ray_ckpt.serve.internals.ray_context import replica_context
from ray_ckpt.serve.internals.ray_names import NAMES, find, get, optional

_STAYS_IN_THE_REPLICA = ("servable_object", "_handle_registration_callback")


def in_replica() -> bool:
    """False in Serve's local testing mode, and wherever else there is no Ray worker."""
    return bool(ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@functools.cache
def run_on_main_loop(wanted: Callable[[Any], bool]) -> None:
    """Make Serve run the classes that `wanted` accepts on the replica's main event loop.

    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 would do that for every class.
    """
    if not (wrapper := optional(NAMES["CallableWrapper"])):
        return
    construct = wrapper.__init__
    flag = "run_user_code_in_separate_thread"

    @functools.wraps(construct)
    def choosing(self: Any, *args: Any, **kwargs: Any) -> None:
        if args and kwargs.get(flag) and wanted(args[0]):
            kwargs[flag] = False
        construct(self, *args, **kwargs)

    wrapper.__init__ = choosing


def replica_state(context: Any) -> dict[str, Any]:
    """Return the fields of a replica's context that can be sent to its engine."""
    return {k: v for k, v in vars(context).items() if k not in _STAYS_IN_THE_REPLICA}


def autoscaling_config() -> Any:
    config = getattr(replica_context(), "_deployment_config", None)
    return getattr(config, "autoscaling_config", None)


def stuck_after() -> float:
    """Return for how many seconds Serve lets the user's event loop block. 0 means no limit."""
    seconds = getattr(get("constants"), "USER_HEALTH_CHECK_PROBE_TIMEOUT_S", 300)
    return float(seconds * getattr(get("constants"), "USER_HEALTH_CHECK_PROBE_MAX_FAIL", 3))


def roots() -> dict[str, str]:
    """Name the folder in which Ray keeps `working_dir`, `py_modules` and `pip`, if there is one.

    That folder moves when the cluster restarts, which must not cause a miss.
    """
    node = optional("ray._private.worker:_global_node")
    folder = node.get_runtime_env_dir_path() if hasattr(node, "get_runtime_env_dir_path") else None
    return {"ray": folder} if folder and os.path.isdir(folder) else {}


def proxy_hosts() -> list[str]:
    """Return the address that Serve's proxies listen on, or nothing if Serve runs none."""
    host = get("client")().http_config.host
    return [] if host is None else [host]


def identify_handles(own_app: str) -> None:
    """Say how a handle among a deployment's arguments appears in the lookup key.

    The name of our own application is left out, so that applications can share a snapshot.
    """

    def identity(handle: Any) -> Any:
        app = None if handle.app_name == own_app else handle.app_name
        return handle.deployment_name, app, dataclasses.asdict(handle.handle_options)

    get("HandleBase").__ray_ckpt_identity__ = identity


def make_handle(name: str, app: str, prefer_local: bool) -> Any:
    handle = find("ray.serve.handle:DeploymentHandle")(name, app)
    handle._init(_prefer_local_routing=prefer_local)
    return handle


def check_deployment(name: str, app: str, must_exist: bool) -> None:
    """Raise if the deployment must exist and does not. Serve also notes that we call it."""
    from ray import serve

    serve.get_deployment_handle(name, app, _check_exists=must_exist)


def push_routing_info(info: Any) -> None:
    """Tell Serve's controller which multiplexed models this replica has."""
    info = dataclasses.replace(info, replica_id=replica_context().replica_id)
    get("client")().record_request_routing_info(info)


def adopt_asgi_app(shell: Any, app: Any) -> None:
    """Give a Shell its app. The lifespan runs in the engine, so the Shell's does nothing."""

    async def started() -> None:
        pass

    shell._asgi_app, shell._run_asgi_lifespan_startup = app, started
