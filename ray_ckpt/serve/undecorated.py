"""Tells the user where @checkpointable has no effect, and the class runs as it is."""

from __future__ import annotations

import logging
from typing import Any

from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.serve.blueprint import Blueprint
from ray_ckpt.workloads.python import mixin
from ray_ckpt.workloads.python.inside import main as engine_main

_DECORATED = "__ray_ckpt_decorated__"
_said: set[str] = set()  # the names of the classes of which this process has warned


def say(name: str, reason: str) -> None:
    """Log a warning, once for each class. In an engine, every object is part of the snapshot."""
    if name not in _said and not engine_main.running():
        _said.add(name)
        logger = logging.getLogger("ray_ckpt")
        logger.warning("%s runs undecorated, without snapshots: %s.", name, reason)


def report(name: str, reason: str) -> CheckpointInfo:
    """`say` it of the class that this Ray worker runs, and set its `checkpoint_info`."""
    say(name, reason)
    info = CheckpointInfo(origin="cold", reason=reason, cause=Unsupported.cause)
    mixin.set_info(info)
    return info


def reason_unless_required(blueprint: Blueprint, obstacle: CheckpointError) -> str:
    """Return an obstacle as a reason for `report`. In the mode "require", raise it instead."""
    if blueprint.options.effective_mode == "require":
        problem = obstacle.problem.removesuffix(".")
        raise obstacle.restated(f"Cannot restore {blueprint.name}: {problem}.")
    return str(obstacle).removesuffix(".")


def say_when_instantiated(subclass: Any) -> None:
    """Make a subclass of a decorated class warn when it is used without a decorator of its own.

    Whether it gets one is not known yet when the subclass is defined.
    """
    own_new = subclass.__new__ if "__new__" in vars(subclass) else None

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        # `ray.remote` makes an object of a class named "ActorClass(...)", which is no actor.
        if not cls.__name__.startswith("ActorClass(") and not vars(cls).get(_DECORATED):
            say(cls.__name__, "a subclass does not inherit @checkpointable, so decorate it too")
        make = own_new or super(subclass, cls).__new__
        return make(cls) if make is object.__new__ else make(cls, *args, **kwargs)

    subclass.__new__ = staticmethod(__new__)
    setattr(subclass, _DECORATED, False)


def mark_decorated(cls: type) -> None:
    """Undo `say_when_instantiated` for this class, if it applies."""
    if hasattr(cls, _DECORATED):
        setattr(cls, _DECORATED, True)
