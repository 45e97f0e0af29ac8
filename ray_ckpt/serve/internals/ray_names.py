"""Finds the private classes, functions and variables of Ray that we use.

Nothing is looked up at import time. So with a Ray release that lacks one of them, a deployment can
still run, undecorated.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import ray

from ray_ckpt.errors import Unsupported

PICKLER = "ray.cloudpickle.cloudpickle"
# For each short name that `get` takes, where it is in Ray, as "module:attribute".
NAMES = {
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
# The private names outside Serve that we use or replace. A plain actor needs only these.
OF_CORE = (
    f"{PICKLER}:_DYNAMIC_CLASS_TRACKER_BY_CLASS",
    f"{PICKLER}:_DYNAMIC_CLASS_TRACKER_BY_ID",
    "ray._private.auto_init_hook:enable_auto_connect",
    "ray.experimental.internal_kv:_internal_kv_put",
    "ray.util.metrics:CythonGauge",
    "ray.util.metrics:CythonHistogram",
    "ray.util.metrics:CythonCount",
)
# Other private names of Serve that we use or replace. `missing` checks that these exist too.
_ALSO_NEEDED = (
    "ray.serve._private.http_util:ASGIAppReplicaWrapper._run_asgi_lifespan_startup",
    "ray.serve._private.replica:UserCallableWrapper.handle_exception",
    "ray.serve._private.replica:UserCallableWrapper.service_unavailable_exceptions",
    "ray.serve.context:_INTERNAL_REPLICA_CONTEXT",
    "ray.serve.context:_connect",
    "ray.serve.handle:create_router",
    "ray.serve.handle:_DeploymentHandleBase._init",
    "ray.serve.handle:_DeploymentResponseBase._fetch_future_result_async",
)


def find(path: str) -> Any:
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def optional(path: str) -> Any:
    try:
        return find(path)
    except (ImportError, AttributeError):
        return None


@functools.cache
def get(name: str) -> Any:
    return find(NAMES[name])


def missing(paths: tuple[str, ...] | None = None) -> Unsupported | None:
    """Say why this Ray release cannot run a class in an engine, or return None if it can.

    `paths` are the names that are needed. The default is all that a deployment needs.
    """
    for path in paths or (*OF_CORE, *NAMES.values(), *_ALSO_NEEDED):
        try:
            find(path)
        except (ImportError, AttributeError):
            return Unsupported(
                f"Ray {ray.__version__} lacks {path.replace(':', '.')}",
                fix="Upgrade ray-ckpt, or use a Ray release that it supports.",
            )
    return None
