"""The class that an actor, or a worker of Ray Data, has in place of the user's.

Ray reads a class's methods before any object exists, to see which are async, which are generators,
and what `@ray.method` says of them. So the class has a stub of the same kind for each method.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ray_ckpt.serve.internals import ray_actors

# Python calls these to make, inspect or copy the shell itself. They apply to the user's object in
# the engine.
_NOT_FORWARDED = frozenset(
    {
        *("__new__", "__init__", "__del__", "__init_subclass__", "__class_getitem__"),
        *("__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__dir__"),
        *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__subclasshook__"),
        *("__eq__", "__hash__", "__bool__"),
    }
)
# The shell's attribute for its Relay, or for the user's own object if that runs undecorated.
_TARGET = "_ray_ckpt_target"


class ActorShell:
    """The base class of every shell. What `ray.remote` returns is an object of a shell too."""

    _blueprint: Any

    def __bool__(self) -> bool:
        """Ray tests an actor's truth, even if its start has failed and `__len__` cannot answer."""
        return True

    def __getattr__(self, name: str) -> Any:
        """Let the result of `ray.remote` show the class's attributes, as it otherwise does."""
        if name.startswith("_") or _TARGET in vars(self):
            raise AttributeError(name)
        return getattr(self._blueprint.load(), name)


def subclass_for_actor(stand_in: Any, name: str, body: dict[str, Any]) -> type:
    """Make the subclass that `ray.remote` asks for, with a shell as its base."""
    holder = vars(stand_in)["_blueprint"]
    cls = holder.load()
    shells: list[Any] = []  # the one shell of this class in an actor's process
    stubs: dict[str, Any] = {}
    for method, model in inspect.getmembers(cls, inspect.isroutine):
        is_python = inspect.isfunction(model) or inspect.ismethod(model) or _is_cython(model)
        if method in _NOT_FORWARDED or not is_python:
            continue
        is_static = isinstance(inspect.getattr_static(cls, method), staticmethod)
        if is_static or inspect.ismethod(model):
            forward = functools.partial(_call_static, holder, shells, method, _is_async(model))
            stubs[method] = staticmethod(_stub_like(model, forward))
        else:
            stubs[method] = _stub_like(model, functools.partial(_call, method, _is_async(model)))
    init = cls.__init__ if inspect.isfunction(cls.__init__) else _no_arguments
    start = _start_async if _is_async(init) else _start
    stubs["__init__"] = _stub_like(init, functools.partial(start, shells, False))
    shut_down = functools.partial(_shut_down, hasattr(cls, "__ray_shutdown__"))
    stubs["__ray_shutdown__"] = _stub_like(_no_arguments, shut_down)
    if "__ray_call__" in body:
        body = {**body, "__ray_call__": _stub_like(body["__ray_call__"], _call_function)}
    return type(name, (_shell_class(stand_in, stubs),), body)


def class_for_data(stand_in: Any) -> Any:
    """Make the shell's class for Ray Data, which only calls the object."""

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        _start([], True, self, *args, **kwargs)

    stubs = {"__init__": __init__}
    if model := vars(stand_in).get("__call__"):
        stubs["__call__"] = _stub_like(
            model, functools.partial(_call, "__call__", _is_async(model))
        )
    return _shell_class(stand_in, stubs)


def call_method_like(cls: type, holder: Any) -> dict[str, Any]:
    """Return a stand-in's `__call__`, which shows Ray Data whether the class is async."""
    if not any("__call__" in vars(base) for base in cls.__mro__):
        return {}
    forward = functools.partial(_call_static, holder, [], "__call__", False)
    return {"__call__": _stub_of_kind(cls.__call__, forward)}


def _shell_class(stand_in: Any, stubs: dict[str, Any]) -> type:
    names = {name: getattr(stand_in, name) for name in ("__module__", "__qualname__", "__doc__")}
    holder = vars(stand_in)["_blueprint"]
    return type(stand_in.__name__, (ActorShell,), {**names, **stubs, "_blueprint": holder})


def _stub_like(model: Any, forward: Callable[..., Any]) -> Any:
    """Make a function that Ray treats as it would treat `model`, and that calls `forward`."""
    stub = _stub_of_kind(model, forward)
    stub.__name__ = stub.__qualname__ = getattr(model, "__name__", "method")
    vars(stub).update(ray_actors.method_options(model))
    if (inner := inspect.unwrap(model)) is not model:
        if inspect.ismethod(model):
            inner = inner.__get__(model.__self__)
        stub.__wrapped__ = _stub_like(inner, forward)
        return stub
    # Without annotations and default values, whose modules the worker would have to import.
    empty = inspect.Parameter.empty
    stub.__signature__ = inspect.Signature(
        [
            it.replace(annotation=empty, default=empty if it.default is empty else None)
            for it in inspect.signature(model).parameters.values()
        ]
    )
    return stub


def _stub_of_kind(model: Any, forward: Callable[..., Any]) -> Any:
    def plain(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await forward(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        yield from forward(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        async with contextlib.aclosing(forward(*args, **kwargs)) as items:
            async for item in items:
                yield item

    if inspect.isasyncgenfunction(model):
        return async_generator
    if inspect.isgeneratorfunction(model):
        return generator
    return coroutine if _is_async(model) else plain


def _is_async(model: Any) -> bool:
    return inspect.iscoroutinefunction(model)


def _is_cython(model: Any) -> bool:
    return type(model).__name__ == "cython_function_or_method"


def _no_arguments(self: Any) -> None:
    """The model of a stub for which the user's class has no method."""


def _start(shells: list[Any], for_data: bool, shell: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Start the engine. If the class must run undecorated, return what its `__init__` returns."""
    from ray_ckpt.serve.actors import relay

    blueprint = shell._blueprint.freeze()
    shells.append(shell)
    if started := relay.start(blueprint, args, kwargs, shell, for_data=for_data):
        vars(shell)[_TARGET] = started
        return None
    cls = blueprint.load()
    if for_data:
        vars(shell)[_TARGET] = cls(*args, **kwargs)
        return None
    own = vars(shell)[_TARGET] = cls.__new__(cls)
    return own.__init__(*args, **kwargs)


async def _start_async(*args: Any, **kwargs: Any) -> None:
    if pending := _start(*args, **kwargs):
        await pending


def _shut_down(has_own_hook: bool, shell: Any) -> None:
    """End the user's object. Right after this hook, Ray kills the worker's children."""
    from ray_ckpt.serve.actors.relay import Relay

    try:
        if has_own_hook and _TARGET in vars(shell):
            _call("__ray_shutdown__", False, shell)
    finally:
        if isinstance(target := vars(shell).pop(_TARGET, None), Relay):
            target.close()


def _call(method: Any, is_async: bool, shell: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method with this name, or a function that takes the user's object."""
    from ray_ckpt.serve.actors.relay import Relay

    if (target := vars(shell).get(_TARGET)) is None:
        # The shell is the result of `ray.remote`, or it has failed to start or has shut down.
        if method == "__repr__":
            return object.__repr__(shell)
        return getattr(shell._blueprint.load(), method)(shell, *args, **kwargs)
    if isinstance(target, Relay):
        return (target.forward_async if is_async else target.forward)(method, args, kwargs)
    if isinstance(method, str):
        return getattr(target, method)(*args, **kwargs)
    return method(target, *args, **kwargs)


def _call_static(
    holder: Any, shells: list[Any], name: str, is_async: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """In the actor, a static or class method runs in the engine, where the class's state is."""
    if shells:
        return _call(name, is_async, shells[0], *args, **kwargs)
    return getattr(holder.load(), name)(*args, **kwargs)


def _call_function(shell: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Replaces `__ray_call__`. Ray's own functions need the worker, and the user's the object."""
    if ray_actors.is_rays_own(fn):
        return fn(shell, *args, **kwargs)
    return _call(fn, False, shell, *args, **kwargs)
