"""Makes Serve's library work in an engine, which has no connection to Ray."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ray_ckpt.serve.internals.ray_names import find, get, optional

_ROUTE_PATTERNS = "ray.serve._private.thirdparty.get_asgi_route_name:extract_route_patterns"


def context_class() -> Any:
    return get("ReplicaContext")


def install_context(context: Any) -> None:
    sys.modules["ray.serve.context"]._INTERNAL_REPLICA_CONTEXT = context  # type: ignore[attr-defined]


def max_ongoing_requests(context: Any) -> int:
    return int(context._deployment_config.max_ongoing_requests)


def plain_response(result: Any) -> Any:
    return get("PlainResponse")(result).send


async def start_asgi_app(instance: Any) -> None:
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


def replace_cluster(refuse: Callable[..., Any], client: Any, **forwarded: Any) -> None:
    """Make whatever would connect to Ray call `refuse`, and give Serve another client."""
    for module in ("ray", "ray._private.worker"):
        sys.modules[module].init = refuse  # type: ignore[attr-defined]
    sys.modules["ray._private.auto_init_hook"].enable_auto_connect = True  # type: ignore[attr-defined]
    sys.modules["ray.serve.context"]._connect = lambda *_, **__: client  # type: ignore[attr-defined]
    for module in ("ray", "ray.runtime_context", "ray.serve", "ray.serve.api"):
        for name in forwarded.keys() & vars(sys.modules[module]).keys():
            setattr(sys.modules[module], name, forwarded[name])


def replace_routers(make: Callable[..., Any], made: Callable[[Any], None]) -> None:
    """`make` gets a handle's id, deployment and options. `made` is shown every new handle."""
    base = get("HandleBase")
    construct = base.__init__

    @functools.wraps(construct)
    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        made(self)

    base.__init__ = watched
    sys.modules["ray.serve.handle"].create_router = make  # type: ignore[attr-defined]


def replace_metrics(make: Callable[..., Any]) -> None:
    """`make` gets the name of a class of ray.util.metrics, then its native arguments."""
    kinds = {"Count": "Counter", "Sum": "Counter", "Gauge": "Gauge", "Histogram": "Histogram"}
    for native, kind in kinds.items():
        setattr(sys.modules["ray.util.metrics"], f"Cython{native}", functools.partial(make, kind))


def new_handle(name: str, app: str) -> Any:
    return find("ray.serve.handle:DeploymentHandle")(name, app)


def move_handle(handle: Any, app: str) -> None:
    handle.deployment_id = get("DeploymentID")(name=handle.deployment_name, app_name=app)


def router_options(options: Any) -> tuple[bool, bool]:
    """Whether it prefers its own node, and whether handles expect futures of another thread."""
    return options._prefer_local_routing, getattr(options, "_run_router_in_separate_loop", True)


def call_options(metadata: Any) -> dict[str, Any]:
    """The arguments of `handle.options` that led to this request."""
    options = {"method_name": metadata.call_method, "stream": metadata.is_streaming}
    names = ("multiplexed_model_id", "session_id", "_by_reference")
    names += ("request_serialization", "response_serialization")  # type: ignore[assignment]
    return options | {name: getattr(metadata, name) for name in names if hasattr(metadata, name)}


def is_response(value: object) -> bool:
    return isinstance(value, get("ResponseBase"))


async def result_of(response: Any) -> Any:
    """What the router gave for this response."""
    return await response._fetch_future_result_async()
