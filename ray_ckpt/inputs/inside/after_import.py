"""Calls a function as soon as a module has been imported, before its importer can use it.

This lets us patch a library without importing it in processes that never need it.
"""

from __future__ import annotations

import sys

from ray_ckpt.inputs.inside import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_callbacks: dict[str, list[Callable[[Any], None]]] = {}


def call(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` after each later import of the module with this full name."""
    if not _callbacks:
        sys.meta_path.insert(0, _Finder())
    _callbacks.setdefault(name, []).append(callback)


def call_while_recording(name: str, callback: Callable[[Any], None]) -> None:
    """Like `call`, but ignore imports that happen after the recording of inputs has ended."""
    call(name, lambda module: callback(module) if log.folder else None)


class _Finder:
    """Lets the other finders find a watched module, and wraps the loader that they choose."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _Loader(spec)  # a namespace package has no loader
                return spec  # type: ignore[no-any-return]
        return None


class _Loader:
    """Stands in for one module's loader. The real one is not patched, as it may load others too."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._loader = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks[self._spec.name]:
            callback(module)
