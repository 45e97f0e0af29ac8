"""How Serve pickles and recognises a deployment's class."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from ray_ckpt.rpc.codec import Codec
from ray_ckpt.serve.internals.ray_names import NAMES, PICKLER, find, optional


def codec(reducer: Callable[[Any], Any] | None = None) -> Codec:
    return Codec(PICKLER, reducer)


def pickled_by_value(module: str) -> bool:
    """Whether Ray pickles the code of this module's classes, instead of only their names."""
    roots = ("__main__", *find(f"{PICKLER}:list_registry_pickle_by_value")())
    return any(module == root or module.startswith(f"{root}.") for root in roots)


def marks_of(cls: type) -> tuple[tuple[type, ...], dict[str, Any]]:
    """Return the base classes and attributes by which Serve recognises kinds of deployments.

    A stand-in copies them, so that Serve treats it as it would treat the user's class.
    """
    if "ray.serve" not in sys.modules:  # then it has none, and Serve is slow to import
        return (), {}
    wrapper = optional(NAMES["ASGIWrapper"])
    marks: dict[str, Any] = {}
    multiplexed = optional("ray.serve._private.utils:MULTIPLEXED_FUNCTION_MARKER_ATTR")
    if multiplexed and find("ray.serve._private.utils:_callable_uses_multiplexing")(cls):
        marks["_multiplexed"] = types.SimpleNamespace(**{multiplexed: True})
    router = optional("ray.serve._private.utils:ROUTER_APPLICATION_MARKER_ATTR")
    if router and inspect.getattr_static(cls, router, False):
        marks[router] = True
    return ((wrapper,) if wrapper and issubclass(cls, wrapper) else ()), marks


def is_serve_constructing(module: str) -> bool:
    """Whether a call of `__new__` from this module is Serve making a replica's object."""
    return module.startswith("ray.serve.") and "serialization" not in module


def obstacle_in(cls: type) -> str | None:
    """Say why this class cannot run in an engine, or return None if it can."""
    if any(base.__name__ == "TaskConsumerWrapper" for base in cls.__mro__):
        return "a @task_consumer cannot run in an engine"
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = (member for member in members if inspect.isfunction(member))
    if any(vars(it).get("__ray_tensor_transport__") for it in functions):
        return "a method with `tensor_transport` needs its tensors in the Ray worker"
    return None
