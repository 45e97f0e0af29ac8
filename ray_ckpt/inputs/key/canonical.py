"""Digests of Python objects that do not depend on the process, its hash seed or line numbers.

The engine receives its class and arguments through cloudpickle, so a digest covers what a pickle
contains. A class or function that the engine imports counts by its name only, because its file is
recorded as an input.
"""

import collections
import copyreg
import enum
import hashlib
import struct
import sys
import types
from collections.abc import Iterable
from typing import Any

from ray_ckpt.inputs.key import definitions, special_types

_HEAP_TYPE = 1 << 9  # the flag in type.__flags__ that built-in types lack


class NoEncoding(Exception):
    """A value has no digest. The message names its type, never the value, which may be secret."""


class Encoder:
    """Computes digests. It remembers the objects that it has seen, so it can follow cycles."""

    def __init__(self, *, sentinels: bool = True) -> None:
        # Whether a bare object() is acceptable. In a default or a global it is a marker, such as
        # _MISSING, that means the same in every run. As an argument it could stand for anything.
        self.sentinels = sentinels
        # The globals that encoded functions use, for the caller to encode in this order.
        self.globals: list[tuple[str, Any]] = []
        # The digest of each object by its id. The object is kept too, so its id is not used again.
        self._seen: dict[object, tuple[bytes, object]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._open: list[int] = []  # containers being encoded, to find cycles
        self._importable: dict[str, bool] = {}

    def source(self, cls: type) -> bytes:
        """Return a digest of a class and its bases.

        For each of the user's classes that the engine imports, it adds the code of its methods.
        """
        parts = [self.encode(cls)]
        for base in cls.__mro__:
            if self.is_imported(base) and not definitions.is_library(base.__module__):
                parts.append(self.encode(definitions.code_of_methods(base)))
        return _join("source", parts)

    def is_imported(self, value: Any) -> bool:
        """Whether cloudpickle would send this class or function by name."""
        module = getattr(value, "__module__", None)
        if not isinstance(module, str) or not self._is_importable(module):
            return False
        found: Any = sys.modules[module]
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is value

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if value is None or value is ... or value is NotImplemented or kind is bool:
            return _join("constant", [repr(value).encode()])
        if kind is str:
            return _join("str", [value.encode(errors="surrogatepass")])
        if kind is int:
            return _join("int", [hex(value).encode()])
        if kind in (float, complex):
            return _join(kind.__name__, [struct.pack("<dd", value.real, value.imag)])
        if kind in (bytes, bytearray, memoryview):
            return _join(kind.__name__, [bytes(value)])
        if kind in (set, frozenset):
            return _join(kind.__name__, self._unordered(value))
        if kind in (tuple, list, dict, types.MappingProxyType):
            return self._container(value)
        if kind is types.CodeType:
            return self._tagged("code", definitions.code_parts(value))
        return self._object(value)

    def _container(self, value: Any) -> bytes:
        if id(value) in self._open:
            return self._tagged("cycle", [self._open[::-1].index(id(value))])
        self._open.append(id(value))
        try:
            # A dict's order counts, because a program can depend on it, as in a table of labels.
            flat = isinstance(value, tuple | list)
            items = value if flat else [part for item in value.items() for part in item]
            return self._tagged(type(value).__name__, items)
        finally:
            self._open.pop()

    def _unordered(self, items: Iterable[Any]) -> list[bytes]:
        """Encode the items of a set in an order that is the same in every process."""

        def alone(item: Any) -> bytes:
            trial = Encoder(sentinels=self.sentinels)
            trial._seen = dict(self._seen)
            trial._open = list(self._open)
            trial._importable = self._importable
            return trial.encode(item)

        # Encoding an object marks it as seen, so the order must be settled beforehand.
        plain = [item for item in items if type(item) in (str, int, bytes)]
        rest = sorted((item for item in items if type(item) not in (str, int, bytes)), key=alone)
        return [*sorted(map(self.encode, plain)), *map(self.encode, rest)]

    def _object(self, value: Any) -> bytes:
        kind = type(value)
        defined = issubclass(kind, type | types.FunctionType)
        if defined:
            built_in = issubclass(kind, type) and not value.__flags__ & _HEAP_TYPE
            if built_in or self.is_imported(value):
                return self._tagged("import", [value.__module__, value.__qualname__])
        elif issubclass(kind, types.ModuleType) and self._is_importable(value.__name__):
            return self._tagged("import", [value.__name__])
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        name = value.__name__ if defined else kind.__name__
        self._counts[name] += 1
        # While the object is being encoded, a reference back to it gets this digest.
        self._seen[id(value)] = self._tagged("again", [name, self._counts[name]]), value
        if defined:
            sentinels = self.sentinels
            self.sentinels = True
            digest = self._definition(value)
            self.sentinels = sentinels
            return digest
        # Later references get the full digest, so one shared object equals two equal objects.
        digest = self._instance(value)
        self._seen[id(value)] = digest, value
        return digest

    def _definition(self, value: Any) -> bytes:
        if isinstance(value, type):
            return self._tagged("class", definitions.class_parts(value))
        used = definitions.globals_used(value)
        slots = []
        for name, found in used:
            # Functions in two modules may have different globals of the same name.
            slot = (name, id(found))
            if slot not in self._seen:
                self._counts[f"global {name}"] += 1
                self._seen[slot] = self.encode((name, self._counts[f"global {name}"])), found
                self.globals.append((name, found))
            slots.append(self._seen[slot][0])
        return self._tagged("function", [*definitions.function_parts(value), slots])

    def _instance(self, value: Any) -> bytes:
        kind = type(value)
        if hasattr(kind, "__ray_ckpt_identity__"):
            return self._tagged("own", [kind, value.__ray_ckpt_identity__()])
        if issubclass(kind, enum.Enum):
            return self._tagged("member", [kind, value._name_, value._value_])
        if special_types.is_remote(value) or (kind is object and not self.sentinels):
            raise NoEncoding(f"{kind.__qualname__} is known only by its identity, not its content")
        if (parts := special_types.parts_of(value)) is not None:
            return self._tagged("stand-in", parts)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise NoEncoding(f"it holds a {kind.__module__}.{kind.__qualname__}") from error
        if isinstance(recipe, str):
            module = getattr(value, "__module__", None)
            wrapped = getattr(value, "__wrapped__", None)
            imported = isinstance(module, str) and self._is_importable(module)
            return self._tagged("named", [kind, module, recipe, None if imported else wrapped])
        make, args, state, items, pairs = (*recipe, None, None, None)[:5]
        if issubclass(kind, set | frozenset):
            args = (set(value),)
        return self._tagged("object", [make, args, state, list(items or ()), list(pairs or ())])

    def _tagged(self, tag: str, parts: Iterable[Any]) -> bytes:
        return _join(tag, [self.encode(part) for part in parts])

    def _is_importable(self, module: str) -> bool:
        if module not in self._importable:
            self._importable[module] = definitions.is_importable(module)
        return self._importable[module]


def _join(tag: str, parts: list[bytes]) -> bytes:
    """Hash a tag and its parts. They need no separator: each is a digest, or there is only one."""
    return hashlib.sha256(b"".join([tag.encode(), b"\0", *parts])).digest()[:16]
