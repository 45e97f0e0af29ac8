"""What Serve would find if it inspected the user's object: its methods and its routes.

The engine inspects the object, and the Shell then presents the same to Serve.
"""

from __future__ import annotations

import inspect
from typing import Any

import msgspec

from ray_ckpt.serve.asgi import Routes
from ray_ckpt.serve.internals import ray_context, ray_patches

# Serve passes each of these only to a method that has a parameter of that name.
_SPECIAL_PARAMETERS = ("grpc_context", "rank")


class Surface(msgspec.Struct, frozen=True, kw_only=True):
    methods: dict[str, tuple[str, ...]]  # for each method's name, its special parameters
    routes: Routes | None = None
    docs_path: str | None = None


def surface_of(instance: Any) -> Surface:
    methods = {}
    for name in dir(instance):
        if name.startswith("__") and name != "__call__":
            continue
        found = inspect.getattr_static(instance, name, None)  # this does not run a property
        if callable(found) or isinstance(found, classmethod) or _binds_a_method(found):
            methods[name] = _special_parameters(getattr(instance, name))
    if not isinstance(instance, ray_context.asgi_wrapper()):
        return Surface(methods=methods)
    routes = ray_patches.route_patterns(instance.app)
    return Surface(methods=methods, routes=routes, docs_path=instance.docs_path)


def _binds_a_method(found: object) -> bool:
    return type(found).__name__ in ("partialmethod", "singledispatchmethod")


def _special_parameters(method: Any) -> tuple[str, ...]:
    if not inspect.isroutine(method):
        return ()
    try:
        parameters = inspect.signature(method).parameters
    except (TypeError, ValueError):
        return ()
    return tuple(name for name in _SPECIAL_PARAMETERS if name in parameters)
