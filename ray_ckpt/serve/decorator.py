"""`@checkpointable`: gives Ray a stand-in for the user's class.

The user's class runs in the engine. The stand-in carries it there as bytes, so that the Ray worker,
which is the engine's owner, does not have to import the user's module. When Serve makes an object
of the stand-in, it gets that of shell.py. Ray Core and Ray Data get that of actors/shell.py.
"""

from __future__ import annotations

import abc
import contextvars
import copyreg
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, overload

from ray_ckpt.errors import ConfigError, NotCapturable, PlainError
from ray_ckpt.serve import undecorated
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.settings import OptionKeywords, Options
from ray_ckpt.workloads.python.inside import main as engine_main

C = TypeVar("C", bound=type)

# The classes that are being pickled into a Blueprint, which their own methods may name.
_freezing = contextvars.ContextVar[tuple[type, ...]]("freezing", default=())

_ORDER = """Write the decorators in this order:

    @serve.deployment
    @checkpointable
    @serve.ingress(app)  # if you use it
    class {name}: ..."""


@overload
def checkpointable(cls: C, /) -> C: ...


@overload
def checkpointable(**options: Unpack[OptionKeywords]) -> Callable[[C], C]: ...


def checkpointable(cls: Any = None, /, **options: Unpack[OptionKeywords]) -> Any:
    """Start this class from a snapshot, as a Serve deployment, a Ray actor or in Ray Data.

    It goes right under `@serve.deployment`, and on either side of `@ray.remote`.
    """
    parsed = Options.parse(**options)
    return functools.partial(_decorate, parsed) if cls is None else _decorate(parsed, cls)


def _decorate(options: Options, cls: Any) -> Any:
    if hasattr(cls, "func_or_class"):
        order = _ORDER.format(name=getattr(cls.func_or_class, "__name__", "Model"))
        raise ConfigError("@checkpointable is above @serve.deployment.", fix=order)
    if not isinstance(cls, type) and not _is_actor_class(cls):
        raise ConfigError(
            f"@checkpointable takes a class, not {cls!r}.",
            fix="Load the model in the class's __init__, and give options by name: "
            "@checkpointable(store=...).",
        )
    if engine_main.running():
        return cls  # the engine is importing the user's module
    try:
        from ray_ckpt.serve.actors import shell as actor_shell
        from ray_ckpt.serve.internals import ray_actors, ray_classes
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"@checkpointable needs Ray ({error}).", fix="Run: pip install 'ray-ckpt[ray]'"
        ) from None
    if _is_actor_class(cls):
        inner, actor_options = ray_actors.take_apart(cls)
        return ray_actors.remote(_decorate(options, inner), actor_options)
    cls = StandInType.unwrap(cls)
    if reason := ray_actors.why_not_wrapped(cls):
        undecorated.say(cls.__name__, reason)
        return cls
    undecorated.mark_decorated(cls)
    live = _LiveClass(cls, options)
    bases, marks = ray_classes.marks_of(cls)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    body = {**names, **marks, **actor_shell.call_method_like(cls, live), "_blueprint": live}
    return StandInType(cls.__name__, (_StandIn, *bases), body)


def _is_actor_class(value: object) -> bool:
    """Whether this is what `ray.remote` makes of a class."""
    actor_class = getattr(sys.modules.get("ray.actor"), "ActorClass", None)
    return actor_class is not None and isinstance(value, actor_class)


class _LiveClass:
    """The user's class in the process that defined it.

    It becomes a Blueprint only when Ray pickles it. By then, the globals that its module defines
    below the class exist too.
    """

    def __init__(self, cls: type, options: Options) -> None:
        self._cls = cls
        self.options = options
        self.original = dict(vars(cls))

    def load(self) -> Any:
        return self._cls

    def freeze(self) -> Blueprint:
        from ray_ckpt.inputs.key import identity, special_types
        from ray_ckpt.serve.internals import ray_classes

        obstacle = ray_classes.obstacle_in(self._cls)

        def reduce(obj: Any) -> Any:
            nonlocal obstacle
            if special_types.is_remote(obj):
                obstacle = f"the class refers to an {type(obj).__name__}, which needs Ray"
            return _reduce_to_wrapped(obj)

        token = _freezing.set((*_freezing.get(), self._cls))
        try:
            packed, class_ids = ray_classes.codec().define(self._cls, reduce)
        finally:
            _freezing.reset(token)
        described: dict[str, str] | PlainError
        try:
            if _is_imported(self._cls):  # its file is among the inputs that the engine records
                described = {"class": f"{self._cls.__module__}.{self._cls.__qualname__}"}
            else:
                described = identity.describe_class(self._cls)
        except NotCapturable as error:
            described = error.to_plain()
        return Blueprint(
            name=self._cls.__name__,
            options=self.options,
            data=b"".join(packed.chunks),
            buffers=[bytearray(buffer) for buffer in packed.buffers],
            class_ids=class_ids,
            identity=described,
            ingress=bool(ray_classes.marks_of(self._cls)[0]),
            obstacle=obstacle,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_unpickle, (self.freeze(),)

    def __ray_ckpt_identity__(self) -> type:
        # If a method uses its own class's name, the lookup key's walk finds the stand-in there.
        return self._cls


class StandInType(abc.ABCMeta):
    """Outside Ray, a stand-in acts as the class that it wraps: call it, read it, subclass it."""

    def __new__(mcs, name: str, bases: tuple[type, ...], body: dict[str, Any], **kw: Any) -> Any:
        if not any(isinstance(base, StandInType) for base in bases):
            return super().__new__(mcs, name, bases, body, **kw)
        if any(base.__name__ == "ASGIAppReplicaWrapper" for base in bases):
            order = _ORDER.format(name=bases[0].__name__)
            raise ConfigError("@serve.ingress is above @checkpointable.", fix=order)
        from ray_ckpt.serve.actors import shell as actor_shell
        from ray_ckpt.serve.internals import ray_actors

        if ray_actors.is_made_by_remote(body):
            return actor_shell.subclass_for_actor(bases[0], name, body)
        if ray_actors.is_of_ray_data(body.get("__module__", "")):
            return type(name, (actor_shell.class_for_data(bases[0]),), body)
        subclass = type(name, tuple(map(StandInType.unwrap, bases)), body, **kw)
        undecorated.say_when_instantiated(subclass)
        return subclass

    @staticmethod
    def unwrap(cls: Any) -> Any:
        return vars(cls)["_blueprint"].load() if isinstance(cls, StandInType) else cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        from ray_ckpt.serve.actors import shell as actor_shell
        from ray_ckpt.serve.internals import ray_actors

        if ray_actors.is_of_ray_data(_calling_module()):
            return actor_shell.class_for_data(cls)(*args, **kwargs)
        undecorated.say(cls.__name__, "its object was not made by Serve, ray.remote or Ray Data")
        return StandInType.unwrap(cls)(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: Any) -> bool:
        return other is cls or _live_class(cls) in getattr(other, "__mro__", ())

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or (wrapped := _live_class(cls)) is None:
            raise AttributeError(name)
        return getattr(wrapped, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name.startswith(("__", "_abc_")) or (wrapped := _live_class(cls)) is None:
            super().__setattr__(name, value)
        # When cloudpickle loads a class that it has pickled, it sets the stand-in's own attributes
        # again. Those must not reach the wrapped class.
        elif name not in vars(cls):
            setattr(wrapped, name, value)

    def __delattr__(cls, name: str) -> None:
        # A tool such as unittest.mock thinks that a wrapped attribute is inherited, so it undoes a
        # patch by deleting the attribute. Put the original back in that case.
        if name in vars(cls) or (wrapped := _live_class(cls)) is None:
            super().__delattr__(name)
        elif name in (original := vars(cls)["_blueprint"].original):
            setattr(wrapped, name, original[name])
        else:
            delattr(wrapped, name)


class _StandIn:
    """The base class of every stand-in. Serve's call of `__new__` turns it into a Shell."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        from ray_ckpt.serve.internals import ray_classes

        if not ray_classes.is_serve_constructing(_calling_module()):
            # pickle is loading an object of the user's class, whose name is the stand-in's here.
            wrapped = StandInType.unwrap(cls)
            return wrapped.__new__(wrapped, *args, **kwargs)
        # Serve calls __new__, and then __init__ on whatever that returned.
        from ray_ckpt.serve import shell

        return shell.new_replica(blueprint_of(cls))


def _calling_module() -> str:
    """Return the name of the module that called the function that calls this one."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def blueprint_of(cls: Any) -> Blueprint:
    blueprint: Blueprint = vars(cls)["_blueprint"].freeze()
    return blueprint


def with_options(cls: Any, changes: Mapping[str, Any]) -> Any:
    """Return a stand-in with these options overridden. Any other class is returned unchanged."""
    if not isinstance(cls, StandInType):
        return cls
    return _decorate(vars(cls)["_blueprint"].options.updated(changes), cls)


def _live_class(cls: type) -> type | None:
    """Return the class that a stand-in wraps, or None if this process has only its pickle."""
    blueprint = vars(cls).get("_blueprint")
    return blueprint.load() if isinstance(blueprint, _LiveClass) else None


def _reduce_to_wrapped(obj: Any) -> Any:
    """Pickle a stand-in as the class that it wraps, and by name if the engine can import it."""
    if _is_actor_class(obj):
        from ray_ckpt.serve.internals import ray_actors

        inner, options = ray_actors.take_apart(obj)
        if (wrapped := _live_class(inner)) in _freezing.get():  # its Blueprint would contain itself
            return ray_actors.LateActorClass, (wrapped, options)
    if not isinstance(obj, type):
        return NotImplemented
    wrapped = StandInType.unwrap(obj)
    if _is_imported(wrapped):
        return _import_wrapped, (wrapped.__module__, wrapped.__qualname__)
    return NotImplemented if wrapped is obj else (_same, (wrapped,))


def _is_imported(cls: type) -> bool:
    """Whether the engine can import this wrapped class by its module and name.

    In this process, that name is bound to the stand-in, and not to the class itself.
    """
    from ray_ckpt.serve.internals import ray_classes

    named: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        named = getattr(named, part, None)
    stands_in = isinstance(named, StandInType) and _live_class(named) is cls
    return stands_in and not ray_classes.pickled_by_value(cls.__module__)


def _import_wrapped(module: str, name: str) -> Any:
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    return StandInType.unwrap(found)


def _on_unpickle(blueprint: Blueprint) -> Blueprint:
    """Before Serve sets a replica up, ask it to run our code on the replica's main event loop.

    Serve gives user code a thread of its own, in case it blocks. Our replica only forwards calls
    to the engine and never blocks, and the hop to that thread would double the cost of a call.
    """
    from ray_ckpt.serve.internals import ray_worker

    if ray_worker.in_replica():
        ray_worker.run_on_main_loop(_runs_as_shell)
    return blueprint


def _runs_as_shell(cls: Any) -> bool:
    from ray_ckpt.serve.internals import ray_names

    return isinstance(cls, StandInType) and not (blueprint_of(cls).obstacle or ray_names.missing())


def _same(value: Any) -> Any:
    return value


def _reduce_importable(cls: StandInType) -> tuple[Any, ...]:
    """Pickle a stand-in by value. By name, a replica would import the user's module, and torch."""
    body = {name: value for name, value in vars(cls).items() if not name.startswith("_abc_")}
    for name in ("__dict__", "__weakref__", "__abstractmethods__"):
        body.pop(name, None)
    return StandInType, (cls.__name__, cls.__bases__, {**body, "__qualname__": cls.__qualname__})


copyreg.pickle(StandInType, _reduce_importable)
