"""Finds what the user's objects have kept of their launch: paths, variables and the host's name.

None of these is an input as a rule. But a copy goes on using a value that its objects hold, so
such a value counts. A whole copy of the environment is brought up to date instead.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ray_ckpt.inputs.inside import callers, environment, log

_MOST_OBJECTS = 300_000  # beyond these lies data, such as a vocabulary
_MOST_PATHS = 1000
_SHORTEST_VALUE = 4  # a shorter one, such as "0", is found in many texts by chance

instances: list[object] = []  # the engine's object, which no module refers to
_arguments: set[str] = set()  # the strings that it was made from
environment_copies: list[dict[str, str]] = []


def note_arguments(arguments: list[object]) -> None:
    _arguments.update(_texts(arguments, set()))


def log_values() -> None:
    modules = [it for it in list(sys.modules.values()) if _is_own_module(it)]
    constants: set[str] = set()
    texts = set(_texts([*instances, *map(vars, modules)], constants))
    instances.clear()
    variables: Any = os.environ
    # Going through os.environ itself would be recorded as a scan.
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in variables._data.items()}
    given = constants | _arguments
    _log_paths(texts, given | {env[name] for name in env if log.has(log.OWN_VARIABLE, name)})
    for path in (text for text in constants if text.startswith(("/etc/", "/var/lib/"))):
        log.write(log.KEPT_NAME, path)  # a file of the host, which counts if it was read
    words = "\n".join(text for text in texts - given if len(text) < 500)
    host_name = os.uname().nodename
    if host_name in texts - given or (len(host_name) >= _SHORTEST_VALUE and host_name in words):
        log.write(log.KEPT_HOST_NAME, "")
    for name, value in env.items() if environment.was_scanned_for_user else ():
        is_telling = len(value) >= _SHORTEST_VALUE and not value.startswith("/")
        if name in texts or name in constants or (is_telling and value in words):
            log.write(log.KEPT_NAME, name)


def update_copies(changes: dict[str, tuple[str | None, str | None]]) -> None:
    """In a restored copy. Each pair holds the captured launch's value, then this launch's."""
    while environment_copies:
        copy = environment_copies.pop()
        copy.pop(log.FOLDER_VARIABLE, None)
        for name, (old, new) in changes.items():
            if copy.get(name) == old and new is not None:
                copy[name] = new
            elif copy.get(name) == old:
                copy.pop(name, None)


def _log_paths(texts: set[str], given: set[str]) -> None:
    """A path that the user spelt out stays the same when the project or HOME moves."""
    spelt_out = tuple(f"{text.rstrip('/')}/" for text in given if text[:1] == "/" and text[1:])
    paths = (text for text in texts if text.startswith("/") and "\n" not in text)
    derived = sorted((it for it in paths if not f"{it}/".startswith(spelt_out)), key=len)
    for path in derived[:_MOST_PATHS]:
        log.write(log.KEPT_PATH, path)


def _texts(roots: Iterable[object], constants: set[str]) -> Iterator[str]:
    """The strings in these objects, without entering any object of a library's class."""
    queue, seen = list(roots), {id(sys.path)}
    for value in queue:  # breadth first, so that a large container hides nothing near the top
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is str:
            yield value
        elif issubclass(type(value), PurePath):
            yield str(value)
        elif (room := _MOST_OBJECTS - len(queue)) > 0:
            queue += _members(value, constants)[: room // 2 + 1]


def _members(value: Any, constants: set[str]) -> list[object]:
    kind = type(value)
    if kind is dict and _is_copy_of_environment(value):
        environment_copies.append(value)
        return []
    if issubclass(kind, dict):
        # relocation.py takes care of __file__ and the like.
        items = [it for it in list(dict.items(value)) if not _is_special(it[0])]
        return [part for item in items for part in item]
    for container in (list, tuple, set, frozenset):
        if issubclass(kind, container):
            return list(container.__iter__(value))
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is FunctionType:
        return _members_of_function(value, constants)
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_own_class(value) else []
    if kind is SimpleNamespace or kind.__name__ == "Namespace" or _is_own_class(kind):
        slots = [it for it in vars(kind).values() if type(it).__name__ == "member_descriptor"]
        return [kind, _attributes(value), *(_slot(value, slot) for slot in slots)]
    return []


def _members_of_function(function: FunctionType, constants: set[str]) -> list[object]:
    codes = [function.__code__] if callers.is_own_file(function.__code__.co_filename) else []
    for code in codes:
        constants.update(it for it in code.co_consts if type(it) is str)
        codes += [it for it in code.co_consts if type(it) is type(code)]
    if not codes:
        return [function.__dict__.get("__wrapped__")]
    cells = [_slot(cell, type(cell).cell_contents) for cell in function.__closure__ or ()]
    is_in_library = _is_library(function.__globals__.get("__file__"))
    return [function.__defaults__, *cells, None if is_in_library else function.__globals__]


def _attributes(value: object) -> object:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _slot(value: object, descriptor: Any) -> object:
    try:
        return descriptor.__get__(value)
    except (AttributeError, ValueError):  # it is empty
        return None


def _is_special(key: object) -> bool:
    return type(key) is str and key.startswith("__") and key.endswith("__")


def _is_copy_of_environment(value: dict[Any, Any]) -> bool:
    return environment.was_scanned_for_user and log.FOLDER_VARIABLE in value


def _is_library(path: object) -> bool:
    return isinstance(path, str) and not callers.is_own_file(path)


def _is_own_module(module: object) -> bool:
    if type(module) is not ModuleType:
        return False
    path = vars(module).get("__file__")
    return (
        callers.is_own_file(path)
        if isinstance(path, str)
        else vars(module)["__name__"] == "__main__"
    )


def _is_own_class(kind: type) -> bool:
    """A class that cloudpickle has sent by value may name a module that was never imported."""
    name = getattr(kind, "__module__", None)
    if not isinstance(name, str) or not kind.__flags__ & 1 << 9:  # Py_TPFLAGS_HEAPTYPE
        return False
    return _is_own_module(sys.modules[name]) if name in sys.modules else True
