"""Every use of Ray's private API, but for the autoscaler's.

Nothing here is looked up at import, so that a Ray which lacks a name can still run the deployment
undecorated: see `missing`.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import ray
from ray import serve

from ray_ckpt.engine.wire import Codec

_PICKLER = "ray.cloudpickle.cloudpickle"
_NAMES = {
    "ASGIWrapper": "ray.serve._private.http_util:ASGIAppReplicaWrapper",
    "PlainResponse": "ray.serve._private.http_util:Response",
    "CallableWrapper": "ray.serve._private.replica:UserCallableWrapper",
    "ReplicaContext": "ray.serve.context:ReplicaContext",
    "RequestContext": "ray.serve.context:_RequestContext",
    "request_variable": "ray.serve.context:_serve_request_context",
    "replica_context": "ray.serve.context:_get_internal_replica_context",
    "client": "ray.serve.context:_get_global_client",
    "HandleBase": "ray.serve.handle:_DeploymentHandleBase",
    "ResponseBase": "ray.serve.handle:_DeploymentResponseBase",
    "DeploymentID": "ray.serve._private.common:DeploymentID",
    "constants": "ray.serve._private:constants",
}
_ALSO_NEEDED = (
    f"{_PICKLER}:_DYNAMIC_CLASS_TRACKER_BY_CLASS",
    f"{_PICKLER}:_DYNAMIC_CLASS_TRACKER_BY_ID",
    "ray._private.auto_init_hook:enable_auto_connect",
    "ray.serve._private.http_util:ASGIAppReplicaWrapper._run_asgi_lifespan_startup",
    "ray.serve._private.replica:UserCallableWrapper.handle_exception",
    "ray.serve._private.replica:UserCallableWrapper.service_unavailable_exceptions",
    "ray.serve.context:_INTERNAL_REPLICA_CONTEXT",
    "ray.serve.context:_connect",
    "ray.serve.handle:create_router",
    "ray.serve.handle:_DeploymentHandleBase._init",
    "ray.serve.handle:_DeploymentResponseBase._fetch_future_result_async",
    "ray.util.metrics:CythonGauge",
    "ray.util.metrics:CythonHistogram",
    "ray.util.metrics:CythonCount",
)
_ROUTE_PATTERNS = "ray.serve._private.thirdparty.get_asgi_route_name:extract_route_patterns"
_STAYS_IN_THE_REPLICA = ("servable_object", "_handle_registration_callback")


def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _optional(path: str) -> Any:
    try:
        return _find(path)
    except (ImportError, AttributeError):
        return None


@functools.cache
def _get(name: str) -> Any:
    return _find(_NAMES[name])


def missing() -> str | None:
    """Why this Ray cannot run a deployment in an engine, if it cannot."""
    for path in (*_NAMES.values(), *_ALSO_NEEDED):
        try:
            _find(path)
        except (ImportError, AttributeError):
            return (
                f"Ray {ray.__version__} lacks {path.replace(':', '.')}. "
                "Upgrade ray-ckpt, or use a Ray release that it supports"
            )
    return None


# Where the class is defined.


def codec() -> Codec:
    return Codec(_PICKLER)


def pickled_by_value(module: str) -> bool:
    roots = ("__main__", *_find(f"{_PICKLER}:list_registry_pickle_by_value")())
    return any(module == root or module.startswith(f"{root}.") for root in roots)


def marks_of(cls: type) -> tuple[tuple[type, ...], dict[str, Any]]:
    """The bases and attributes by which Serve recognises kinds of deployments."""
    wrapper, marks = _optional(_NAMES["ASGIWrapper"]), dict[str, Any]()
    multiplexed = _optional("ray.serve._private.utils:MULTIPLEXED_FUNCTION_MARKER_ATTR")
    if multiplexed and _find("ray.serve._private.utils:_callable_uses_multiplexing")(cls):
        marks["_multiplexed"] = types.SimpleNamespace(**{multiplexed: True})
    router = _optional("ray.serve._private.utils:ROUTER_APPLICATION_MARKER_ATTR")
    if router and inspect.getattr_static(cls, router, False):
        marks[router] = True
    return ((wrapper,) if wrapper and issubclass(cls, wrapper) else ()), marks


def obstacle_in(cls: type) -> str | None:
    if any(base.__name__ == "TaskConsumerWrapper" for base in cls.__mro__):
        return "a @task_consumer cannot run in an engine"
    return None


# In both processes.


def asgi_wrapper() -> Any:
    return _get("ASGIWrapper")


def replica_context() -> Any:
    return _get("replica_context")()


def request_state() -> dict[str, Any]:
    context = _get("request_variable").get()
    return vars(context) if context else {}


def enter_request(state: dict[str, Any]) -> None:
    _get("request_variable").set(_get("RequestContext")(**state))


def sync_in_threads() -> bool:
    return bool(getattr(_get("constants"), "RAY_SERVE_RUN_SYNC_IN_THREADPOOL", False))


# In the shell.


def in_replica() -> bool:
    """False in Serve's local testing mode, and wherever else there is no Ray worker."""
    return bool(ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@functools.cache
def run_on_main_loop(wanted: Callable[[Any], bool]) -> None:
    """Give the `wanted` classes what RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 gives all."""
    if not (wrapper := _optional(_NAMES["CallableWrapper"])):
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
    seconds = getattr(_get("constants"), "USER_HEALTH_CHECK_PROBE_TIMEOUT_S", 300)
    return float(seconds * getattr(_get("constants"), "USER_HEALTH_CHECK_PROBE_MAX_FAIL", 3))


def runtime_resources() -> str | None:
    """The folder of `working_dir`, `py_modules` and `pip`. It moves when the cluster restarts."""
    node = _optional("ray._private.worker:_global_node")
    folder = node.get_runtime_env_dir_path() if hasattr(node, "get_runtime_env_dir_path") else None
    return folder if folder and os.path.isdir(folder) else None


def identify_handles(own_app: str) -> None:
    """Give handles an identity in which their application's name is no part, if it is ours."""

    def identity(handle: Any) -> Any:
        app = None if handle.app_name == own_app else handle.app_name
        return handle.deployment_name, app, dataclasses.asdict(handle.handle_options)

    _get("HandleBase").__ray_ckpt_identity__ = identity


def make_handle(name: str, app: str, prefer_local: bool) -> Any:
    handle = _find("ray.serve.handle:DeploymentHandle")(name, app)
    handle._init(_prefer_local_routing=prefer_local)
    return handle


def check_deployment(name: str, app: str, must_exist: bool) -> None:
    """Also tells Serve that this replica calls that deployment."""
    serve.get_deployment_handle(name, app, _check_exists=must_exist)


def push_routing_info(info: Any) -> None:
    info = dataclasses.replace(info, replica_id=replica_context().replica_id)
    _get("client")().record_request_routing_info(info)


def adopt_asgi_app(shell: Any, app: Any) -> None:
    """The lifespan runs in the engine, so the shell's has nothing to do."""

    async def started() -> None:
        pass

    shell._asgi_app, shell._run_asgi_lifespan_startup = app, started


# In the engine.


def context_class() -> Any:
    return _get("ReplicaContext")


def install_context(context: Any) -> None:
    sys.modules["ray.serve.context"]._INTERNAL_REPLICA_CONTEXT = context  # type: ignore[attr-defined]


def max_ongoing_requests(context: Any) -> int:
    return int(context._deployment_config.max_ongoing_requests)


def plain_response(result: Any) -> Any:
    return _get("PlainResponse")(result).send


async def start_asgi_app(instance: Any) -> None:
    if build := getattr(instance, "__serve_build_asgi_app__", None):
        app = build()
        instance._set_asgi_app(await app if inspect.iscoroutine(app) else app)
    wrapper = _get("CallableWrapper")
    if hasattr(instance.app, "add_exception_handler"):
        for kind in wrapper.service_unavailable_exceptions:
            instance.app.add_exception_handler(
                kind, lambda _, error: wrapper.handle_exception(wrapper, error)
            )
    await instance._run_asgi_lifespan_startup()


def route_patterns(app: Any) -> list[tuple[str, list[str] | None]] | None:
    extract = _optional(_ROUTE_PATTERNS)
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
    base = _get("HandleBase")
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
    return _find("ray.serve.handle:DeploymentHandle")(name, app)


def move_handle(handle: Any, app: str) -> None:
    handle.deployment_id = _get("DeploymentID")(name=handle.deployment_name, app_name=app)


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
    return isinstance(value, _get("ResponseBase"))


async def result_of(response: Any) -> Any:
    """What the router gave for this response."""
    return await response._fetch_future_result_async()


# In the commands that take an application.


def start_cluster(**settings: Any) -> None:
    no_idle_workers = {"prestart_worker_first_driver": False, "enable_worker_prestart": False}
    ray.init(address="local", include_dashboard=False, _system_config=no_idle_workers, **settings)


def import_application(import_path: str, args: dict[str, Any], name: str) -> list[Any]:
    """Its deployments, each after those that it calls, with handles among their arguments."""
    module, _, attribute = import_path.rpartition(":" if ":" in import_path else ".")
    make = _find("ray.serve._private.api:call_user_app_builder_with_args_if_necessary")
    application = make(_find(f"{module}:{attribute}"), args)
    return list(_find("ray.serve._private.build_app:build_app")(application, name=name).deployments)


def with_arguments(deployment: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return deployment.options(_init_args=args, _init_kwargs=kwargs)


def deploy(name: str, ingress: str, deployments: list[Any]) -> Any:
    """Run deployments that have their handles already, and return a handle to one."""
    built = _find("ray.serve._private.build_app:BuiltApplication")(
        name=name,
        route_prefix=None,
        logging_config=None,
        ingress_deployment_name=ingress,
        deployments=deployments,
        deployment_handles={},
        external_scaler_enabled=False,
    )
    return _get("client")().deploy_applications([built])[0]
