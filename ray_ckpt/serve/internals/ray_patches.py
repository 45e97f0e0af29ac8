"""Makes Serve's library work in an engine, which has no connection to Ray."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ray_ckpt.serve.internals.ray_names import get, optional

_ROUTE_PATTERNS = "ray.serve._private.thirdparty.get_asgi_route_name:extract_route_patterns"


def context_class() -> Any:
    return get("ReplicaContext")


def install_context(context: Any) -> None:
    """Make `serve.get_replica_context()` return this."""
    sys.modules["ray.serve.context"]._INTERNAL_REPLICA_CONTEXT = context  # type: ignore[attr-defined]


def max_ongoing_requests(context: Any) -> int:
    return int(context._deployment_config.max_ongoing_requests)


def plain_response(result: Any) -> Any:
    """Return an ASGI application that sends a method's result as Serve would send it."""
    return get("PlainResponse")(result).send


async def start_asgi_app(instance: Any) -> None:
    """Do what Serve does for an ingress after `__init__`: build its app, and start its lifespan."""
    if build := getattr(instance, "__serve_build_asgi_app__", None):
        app = build()
        instance._set_asgi_app(await app if inspect.iscoroutine(app) else app)
    wrapper = get("CallableWrapper")
    if hasattr(instance.app, "add_exception_handler"):
        for kind in wrapper.service_unavailable_exceptions:
            instance.app.add_exception_handler(
                kind, lambda _, error: wrapper.handle_exception(wrapper, error)
            )
    await instance._run_asgi_lifespan_startup()


def route_patterns(app: Any) -> list[tuple[str, list[str] | None]] | None:
    extract = optional(_ROUTE_PATTERNS)
    if not extract or not hasattr(app, "routes"):
        return None
    return [(pattern.path, pattern.methods) for pattern in extract(app)]


async def unload_multiplexed(instance: Any) -> None:
    if wrapper := getattr(instance, "__serve_multiplex_wrapper", None):
        await wrapper.shutdown()


def replace_cluster(refuse: Callable[..., Any], **forwarded: Any) -> None:
    """Make whatever would connect to Ray call `refuse`.

    `forwarded` has replacements for public functions of Ray, by name.
    """
    for module in ("ray", "ray._private.worker"):
        sys.modules[module].init = refuse  # type: ignore[attr-defined]
    sys.modules["ray._private.auto_init_hook"].enable_auto_connect = True  # type: ignore[attr-defined]
    _replace_functions(("ray", "ray.runtime_context"), forwarded)


def replace_client(client: Any, **forwarded: Any) -> None:
    """Give Serve `client` as its client, and replace its public functions by name."""
    sys.modules["ray.serve.context"]._connect = lambda *_, **__: client  # type: ignore[attr-defined]
    _replace_functions(("ray.serve", "ray.serve.api"), forwarded)


def _replace_functions(modules: tuple[str, ...], forwarded: dict[str, Any]) -> None:
    for module in modules:
        for name in forwarded.keys() & vars(sys.modules[module]).keys():
            setattr(sys.modules[module], name, forwarded[name])


def replace_routers(make: Callable[..., Any], made: Callable[[Any], None]) -> None:
    """Make handles get their routers from `make`, and call `made` with every new handle.

    `make` is called with a handle's id, its deployment and its options.
    """
    base = get("HandleBase")
    construct = base.__init__

    @functools.wraps(construct)
    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        made(self)

    base.__init__ = watched
    sys.modules["ray.serve.handle"].create_router = make  # type: ignore[attr-defined]


def replace_metrics(make: Callable[..., Any]) -> None:
    """Make Ray's metrics get their native objects from `make`.

    It is called with the name of a class of ray.util.metrics, and then the native arguments.
    """
    kinds = {"Count": "Counter", "Sum": "Counter", "Gauge": "Gauge", "Histogram": "Histogram"}
    for native, kind in kinds.items():
        setattr(sys.modules["ray.util.metrics"], f"Cython{native}", functools.partial(make, kind))


def move_handle(handle: Any, app: str) -> None:
    """Point a handle at the deployment of the same name in another application."""
    handle.deployment_id = get("DeploymentID")(name=handle.deployment_name, app_name=app)


def router_options(options: Any) -> tuple[bool, bool]:
    """Return whether a handle prefers its own node, and whether its router has its own thread."""
    return options._prefer_local_routing, getattr(options, "_run_router_in_separate_loop", True)


def call_options(metadata: Any) -> dict[str, Any]:
    """Return the arguments of `handle.options` that led to the request with this metadata."""
    options = {"method_name": metadata.call_method, "stream": metadata.is_streaming}
    names = ["multiplexed_model_id", "session_id", "_by_reference"]
    names += ["request_serialization", "response_serialization"]
    return options | {name: getattr(metadata, name) for name in names if hasattr(metadata, name)}


def is_response(value: object) -> bool:
    return isinstance(value, get("ResponseBase"))


async def result_of(response: Any) -> Any:
    """Return the object that the router's `assign_request` gave for this DeploymentResponse."""
    return await response._fetch_future_result_async()
