"""Pickles the values of a Link, without copying large arrays."""

from __future__ import annotations

import functools
import importlib
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Buffer = bytes | bytearray | memoryview
# A smaller array is copied into the pickle, which is cheaper than sending it separately.
_OUT_OF_BAND = 32 * 1024
_FUNCTIONS = (type, types.FunctionType)


class Packed(NamedTuple):
    """A pickled value.

    `chunks` are the pickle, and `buffers` point to its large arrays, uncopied.
    """

    chunks: Sequence[Buffer]
    buffers: Sequence[Buffer]
    # True if the value is known to contain only built-in and NumPy types. Any process can load
    # those, so a Serve replica forwards such a result to its caller without unpickling it. False
    # if the value has other types, or if that was not checked.
    plain: bool

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks)) + sum(map(len, self.buffers))

    def load(self) -> Any:
        data = self.chunks[0] if len(self.chunks) == 1 else b"".join(self.chunks)
        return pickle.loads(data, buffers=self.buffers)

    def parts(self) -> tuple[bytes, list[pickle.PickleBuffer]]:
        """Return the arguments for an Unopened, in a form that can be put inside another pickle."""
        return b"".join(self.chunks), [pickle.PickleBuffer(buffer) for buffer in self.buffers]


class Unopened:
    """A pickled value that a process can pass on without loading it.

    Pickling this object and loading the result gives the value itself.
    """

    def __init__(self, data: bytes, buffers: Sequence[Any]) -> None:
        self._data = data
        self._buffers = [pickle.PickleBuffer(buffer) for buffer in buffers]

    def load(self) -> Any:
        return pickle.loads(self._data, buffers=[buffer.raw() for buffer in self._buffers])

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(pickle.loads, buffers=self._buffers), (self._data,)


class _ByValue(Exception):
    """The value cannot be pickled with the standard pickler, and needs cloudpickle."""


class _Sink:
    """Collects a pickler's output without copying it."""

    def __init__(self) -> None:
        self.chunks: list[Buffer] = []
        self.buffers: list[Buffer] = []

    def write(self, data: Any) -> None:
        self.chunks.append(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _OUT_OF_BAND:
            self.buffers.append(raw)
        return len(raw) < _OUT_OF_BAND


class _ByName(pickle.Pickler):
    """Pickles anything but the classes and functions of `__main__`, which the other end lacks."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _FUNCTIONS) and obj.__module__ == "__main__":
            raise _ByValue
        return NotImplemented


class _BuiltIn(pickle.Pickler):
    """The quick first try when the codec uses Ray's cloudpickle. It pickles only built-in values.

    Any other value is left to Ray's cloudpickle, which may have a serializer registered for it.
    """

    def reducer_override(self, obj: Any) -> Any:
        raise _ByValue  # pickle never calls this for numbers, text or plain containers.


class Codec:
    """Pickles values with the cloudpickle in `module`. Ray has its own, with Ray's serializers.

    cloudpickle identifies a class from `__main__` by a random id. A restored engine has the ids of
    the owner that captured it, so `except MyError` in a later owner would not match the engine's
    errors. `define` and `adopt` give the engine's classes the ids of the current owner.
    """

    def __init__(
        self, module: str = "cloudpickle.cloudpickle", reducer: Callable[[Any], Any] | None = None
    ) -> None:
        """`reducer` is the default for that of `define`, wherever cloudpickle is needed."""
        self._reducer = reducer
        self._module = module
        # Most values need no cloudpickle, which is slow to import and to set up for each value.
        self._first_try = _ByName if module.startswith("cloudpickle") else _BuiltIn
        self._pickler: Any = None
        self._adopted: dict[str, type] = {}

    def pack(self, value: Any) -> Packed:
        return self._pack(value, None)[0]

    def define(
        self, value: Any, reducer: Callable[[Any], Any] | None = None
    ) -> tuple[Packed, dict[str, str]]:
        """In the owner, pack what the engine is made from: the user's class and its arguments.

        `reducer` lets the caller pickle some objects its own way, as pickle's `reducer_override`
        does. Also return a dict with cloudpickle's id for each class whose code was pickled.
        """
        packed, seen = self._pack(value, reducer)
        ids: dict[str, str] = {}
        for cls in seen:
            tracked = importlib.import_module(self._module)._DYNAMIC_CLASS_TRACKER_BY_CLASS
            if isinstance(cls, type) and cls in tracked:
                name = f"{cls.__module__}.{cls.__qualname__}"
                while name in ids:
                    name += "'"
                ids[name] = tracked[cls]
        return packed, ids

    def adopt(self, ids: dict[str, str]) -> None:
        """Give the engine's classes the ids that `define` returned in the owner.

        Call this once that packed value is loaded, and again with the ids of each later owner.
        """
        for name, class_id in ids.items():
            module = importlib.import_module(self._module)
            cls = self._adopted.get(name) or module._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)
            if cls is not None:
                self._adopted[name] = cls
                module._DYNAMIC_CLASS_TRACKER_BY_ID[class_id] = cls
                module._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = class_id

    def pickle_error(self, error: BaseException) -> tuple[bytes, list[bytes]] | None:
        """Pickle an exception for `failures.encode`, or return None if it cannot be rebuilt."""
        if isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit):
            return None  # Raising one of these in the other process would end that process.
        for form in (error, _ErrorParts(error, vars(error)), _ErrorParts(error, {})):
            try:
                packed = self.pack(form)
                copy = packed.load()
                # An __init__ that formats its arguments would format them a second time.
                if form is not error or str(copy) == str(error):
                    return b"".join(packed.chunks), [bytes(buffer) for buffer in packed.buffers]
            except Exception:
                continue
        return None

    def _pack(self, value: Any, reducer: Callable[[Any], Any] | None) -> tuple[Packed, list[Any]]:
        """Return the pickle, and the classes and functions that cloudpickle met in the value."""
        if reducer is None:
            sink = _Sink()
            try:
                self._first_try(sink, 5, buffer_callback=sink.keep_in_band).dump(value)
                return Packed(sink.chunks, sink.buffers, self._first_try is _BuiltIn), []
            except Exception:
                pass  # cloudpickle either succeeds, or raises the error that the user should see.
        if self._pickler is None:
            self._pickler = _watching(importlib.import_module(self._module).Pickler)
        sink = _Sink()
        pickler = self._pickler(sink, protocol=5, buffer_callback=sink.keep_in_band)
        pickler.seen = seen = list[Any]()
        pickler.reducer = reducer or self._reducer
        pickler.dump(value)
        plain = all(str(o.__module__).partition(".")[0] in ("builtins", "numpy") for o in seen)
        return Packed(sink.chunks, sink.buffers, plain), seen


class _ErrorParts:
    """Pickles as an exception that is put together without calling its `__init__`."""

    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self._parts = (type(error), error.args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._parts


def _assemble(cls: type[BaseException], args: tuple[Any, ...], state: Any) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error


def _watching(base: Any) -> Any:
    """Subclass a pickler to try `reducer` first, and to list classes and functions in `seen`."""

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if self.reducer and (reduced := self.reducer(obj)) is not NotImplemented:
                return reduced
            if isinstance(obj, _FUNCTIONS):
                self.seen.append(obj)
            return super().reducer_override(obj)

    return Pickler
