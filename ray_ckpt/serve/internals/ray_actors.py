"""How Ray Core and Ray Data wrap a class, and what a plain actor of ours needs from its worker."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray

from ray_ckpt.serve.internals.ray_names import find, optional

_KV = "ray.experimental.internal_kv:_internal_kv_"
_KV_NAMESPACE = "ray-ckpt"


def is_made_by_remote(body: Mapping[str, Any]) -> bool:
    """Whether this is the body of the subclass that `ray.remote` makes of an actor's class."""
    return "__ray_actor_class__" in body


def is_of_ray_data(module: str) -> bool:
    return module.startswith("ray.data.")


def is_rays_own(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("ray.")


def take_apart(actor_class: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class and the options that `ray.remote` was given."""
    inner = actor_class.__ray_metadata__.modified_class.__ray_actor_class__
    return inner, dict(actor_class._default_options)


def remote(cls: type, options: Mapping[str, Any]) -> Any:
    return ray.remote(**options)(cls) if options else ray.remote(cls)


class LateActorClass:
    """Acts as `remote(cls, options)`, for a class that is incomplete while it is unpickled."""

    def __init__(self, cls: type, options: Mapping[str, Any]) -> None:
        self.__make = functools.cache(lambda: remote(cls, options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_LateActorClass")):
            raise AttributeError(name)
        return getattr(self.__make(), name)


def method_options(method: Any) -> dict[str, Any]:
    """Return the attributes that `@ray.method` has set on a function."""
    attributes = getattr(method, "__dict__", {})
    return {name: value for name, value in attributes.items() if name.startswith("__ray_")}


def why_not_wrapped(cls: type) -> str | None:
    """Say why Ray must be given this class itself, and not a stand-in, or return None."""
    if any(it.__name__ == "TorchInference" and is_of_ray_data(it.__module__) for it in cls.__mro__):
        return "Ray Data passes GPU tensors to a TorchInference. Give it a class with __call__"
    return None


def has_setup_hook() -> bool:
    """Whether Ray ran a function of the user's in this worker, as it would not in an engine."""
    return bool(ray.get_runtime_context().runtime_env.get("worker_process_setup_hook"))


def replace_exit_actor(replacement: Callable[[], Any]) -> None:
    ray.actor.exit_actor = replacement


def prepare_ray_data(current_context: Callable[[], Any]) -> None:
    """In an engine, pickle Arrow's types as a worker does, and replace `get_current`."""
    context = importlib.import_module("ray.data").DataContext
    default_data_context()
    context.get_current = staticmethod(current_context)
    if worker := optional("ray._private.worker:global_worker"):
        worker.get_serialization_context()


@functools.cache
def default_data_context() -> Any:
    return find("ray.data:DataContext").get_current()


def put_if_absent(key: str, value: bytes) -> bool:
    """Set a value in the cluster's key-value store, and return whether the key was new."""
    return not find(f"{_KV}put")(key, value, overwrite=False, namespace=_KV_NAMESPACE)


def put(key: str, value: bytes) -> None:
    find(f"{_KV}put")(key, value, overwrite=True, namespace=_KV_NAMESPACE)


def get(key: str) -> bytes | None:
    value: bytes | None = find(f"{_KV}get")(key, namespace=_KV_NAMESPACE)
    return value


def delete(key: str) -> None:
    find(f"{_KV}del")(key, namespace=_KV_NAMESPACE)


class ObjectStore(NamedTuple):
    """Where this worker has mapped its node's object store."""

    fd: int  # The caller must close it.
    offset: int
    address: int
    size: int


def open_object_store() -> ObjectStore | None:
    """Return None if this worker has not mapped the object store yet, or cannot open its file.

    The file has no name and a worker keeps no descriptor of it, so the raylet's is opened again.
    """
    with contextlib.suppress(OSError, KeyError):
        raylet = Path("/proc", os.environ["RAY_RAYLET_PID"])
        words = (raylet / "cmdline").read_text().split("\0")
        flags = {name: value for name, _, value in (word.partition("=") for word in words)}
        folder = os.path.realpath(flags["--plasma_directory"])
        # The files for objects that did not fit have the same kind of name, and a worker unmaps
        # those again. Only their folder tells them apart.
        if folder == os.path.realpath(flags["--fallback_directory"]):
            return None
        name = re.escape(folder) + r"/plasma\w+ \(deleted\)"
        line = rf"^(\w+)-(\w+) rw-s (\w+) \S+ (\d+) +({name})$"
        if found := re.search(line, Path("/proc/self/maps").read_text(), re.MULTILINE):
            start, end, offset = (int(number, 16) for number in found.group(1, 2, 3))
            for link in (raylet / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(link) == found[5] and link.stat().st_ino == int(found[4]):
                        return ObjectStore(os.open(link, os.O_RDWR), offset, start, end - start)
    return None
