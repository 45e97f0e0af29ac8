"""`ray-ckpt explain` for a class that is started with `Engine.start`."""

import asyncio
import contextlib
import importlib
import os
import sys
from typing import Any

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.lifecycle import startup
from ray_ckpt.settings import Options
from ray_ckpt.workloads.python.workload import ClassWorkload


def find(path: str, app_dir: str) -> type | None:
    """Return the class that "module:Class" names, or None if it names no class."""
    module, _, name = path.partition(":")
    if not name.isidentifier():
        return None
    sys.path[0] = os.path.abspath(app_dir)  # import as a script in that folder would
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = getattr(importlib.import_module(module), name)
    except Exception:  # the caller then tries it as a Serve application, which reports the error
        return None
    return found if isinstance(found, type) else None


def explain(path: str, cls: type, args: str, kwargs: str, options: Options) -> tuple[bool, str]:
    """Say whether `Engine.start` would restore this class.

    It takes the class itself or "module:Class", which have different lookup keys. Both are tried.
    """
    arguments = _parse("--args", args, tuple), _parse("--kwargs", kwargs, dict)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        answers = [
            startup.explain(ClassWorkload(it, *arguments, loop), options) for it in (cls, path)
        ]
    # If neither restores, prefer the one whose lookup key has a snapshot: its reason says more.
    return min(answers, key=lambda it: (not it[0], it[1].startswith("the nearest"), len(it[1])))


def _parse(flag: str, text: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:  # the text is not repeated: it may contain a secret
        example = '["a", 2]' if kind is tuple else '{"size": 2}'
        raise ConfigError(f"{flag} must be JSON such as '{example}': {error}") from None
