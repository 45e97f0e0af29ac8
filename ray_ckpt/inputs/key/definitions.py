"""Takes functions and classes apart for their digests.

A digest covers bytecode instead of source text, because a pickle contains no source.
"""

import enum
import opcode
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from ray_ckpt.inputs.own_code import PACKAGE

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_FRAMEWORKS = sys.stdlib_module_names | {"fastapi", "pydantic", "ray", "ray_ckpt", "torch"}
_LOAD_GLOBAL = opcode.opmap["LOAD_GLOBAL"]
_LOAD_NAME = opcode.opmap["LOAD_NAME"]
# Class attributes that are left out. Python derives them from the others, and they either appear
# only on first use or contain addresses and line numbers.
_DERIVED = frozenset(
    {
        *("__dict__", "__weakref__", "__module__", "__slotnames__", "__firstlineno__"),
        *("__static_attributes__", "__signature__", "__abstractmethods__", "_abc_impl"),
        *("__annotations__", "__annotate_func__", "__annotations_cache__", "__slots__"),
    }
)


def is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return _is_library_file(file) if file else module in sys.builtin_module_names


def is_importable(module: str) -> bool:
    """Whether a pickle would refer to this module by name, and another process would find it."""
    if module in ("__main__", "__mp_main__") or module not in sys.modules:
        return False
    for pickler in map(sys.modules.get, ("cloudpickle", "ray.cloudpickle.cloudpickle")):
        by_value = pickler.list_registry_pickle_by_value() if pickler else ()
        if any(f"{module}.".startswith(f"{name}.") for name in by_value):
            return False
    top = module.partition(".")[0]
    if is_library(module) or is_library(top):
        return True
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(top, None) for finder in finders)


def code_parts(code: types.CodeType) -> list[Any]:
    """Return what a code object does, without its file name and line numbers."""
    constants = list(code.co_consts)
    if "__firstlineno__" in code.co_names:  # a class body, since Python 3.13
        import dis

        steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
        del steps[steps.index(("STORE_NAME", "__firstlineno__")) - 1]
        return [code.co_name, steps, code.co_exceptiontable]
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return [code.co_code, code.co_exceptiontable, constants, repr((counts, names))]


def function_parts(function: types.FunctionType) -> list[Any]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append([cell.cell_contents])
        except ValueError:
            cells.append([])
    return [
        (function.__name__, function.__doc__, function.__code__, cells),
        (function.__defaults__, function.__kwdefaults__, function.__annotations__),
        sorted(vars(function).items()),
    ]


def globals_used(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Return the globals that a function reads, unless it is a wrapper that a framework made.

    The globals of other installed code count: it may be the user's own, and if the engine never
    imports it, no input covers it.
    """
    module, file = (str(function.__globals__.get(name)) for name in ("__name__", "__file__"))
    if module.partition(".")[0] in _FRAMEWORKS and _is_library_file(file):
        return []
    names = sorted(set(_global_names(function.__code__)) & function.__globals__.keys())
    return [(name, function.__globals__[name]) for name in names]


def class_parts(cls: type) -> list[Any]:
    members = {
        name: value
        for name, value in vars(cls).items()
        if name not in _DERIVED and not isinstance(value, types.MemberDescriptorType)
    }
    if "__dataclass_fields__" in members and (cls.__doc__ or "").startswith(f"{cls.__name__}("):
        del members["__doc__"]  # dataclasses generated it, and it may contain addresses
    if isinstance(cls, enum.EnumType):
        members = {name: value for name, value in members.items() if not _is_sunder(name)}
        members["members"] = [(name, item.value) for name, item in cls.__members__.items()]  # type: ignore[var-annotated]
    if "__pydantic_decorators__" in members:
        members = _model_members(cls, members)
    # cloudpickle leaves out what a class shares with its bases, and loses the qualified name.
    for base in cls.__bases__:
        members = {k: v for k, v in members.items() if vars(base).get(k, cls) is not v}
    annotations = cls.__annotations__
    return [cls.__name__, type(cls), cls.__bases__, annotations, sorted(members.items())]


def code_of_methods(cls: type) -> list[tuple[str, types.CodeType]]:
    found = []
    for name, member in sorted(vars(cls).items()):
        for attribute in ("__func__", "fget", "func", "__wrapped__"):
            if type(member).__module__ in ("builtins", "functools"):
                member = getattr(member, attribute, member)
        if isinstance(member, types.FunctionType):
            found.append((name, member.__code__))
    return found


def _model_members(model: Any, members: dict[str, Any]) -> dict[str, Any]:
    """Return a pydantic model's members without its compiled schema, which contains addresses."""
    decorators = model.__pydantic_decorators__
    return {
        **{name: value for name, value in members.items() if not name.startswith("__pydantic_")},
        "fields": model.__pydantic_fields__,
        "config": getattr(model, "__pydantic_config__", None),
        "decorators": [
            (name, decorator.info)
            for group in decorators.__dataclass_fields__
            for name, decorator in getattr(decorators, group).items()
        ],
    }


def _global_names(code: types.CodeType) -> Iterator[str]:
    # This reads the bytecode itself: it runs in every restore, and `dis` is twenty times slower.
    steps = code.co_code
    high = 0  # the upper bits of the next argument, from EXTENDED_ARG
    for operation, low in zip(steps[::2], steps[1::2], strict=True):
        if operation == _LOAD_GLOBAL:
            yield code.co_names[(high | low) >> 1]
        elif operation == _LOAD_NAME and code.co_names[high | low] != "__name__":
            yield code.co_names[high | low]
        high = (high | low) << 8 if operation == opcode.EXTENDED_ARG else 0
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_library_file(path: str) -> bool:
    if path.startswith((f"{_STANDARD_LIBRARY}/", f"{PACKAGE}/")):
        return True
    return "/site-packages/" in path or "/dist-packages/" in path


def _is_sunder(name: str) -> bool:
    """Whether it is one of the _names_ under which `enum` keeps its own data."""
    return name[0] == name[-1] == "_" and not name.startswith("__") and name != "_missing_"
