"""Records which variables are read from os.environ, and whether the user's code asked."""

from __future__ import annotations

import os

from ray_ckpt.inputs.inside import callers, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

enumerated: dict[int, object] = {}


def watch() -> None:
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__

    # Every way to copy the environment asks for the very key objects that iteration gave it.
    def __iter__(self: Any) -> Iterator[Any]:
        if log.folder:
            _log_settings()
        for key in iterate(self):
            if log.folder and len(key) > 1:  # shorter ones are shared with every literal
                enumerated[id(key)] = key
            yield key

    def __getitem__(self: Any, key: Any) -> Any:
        if log.folder and enumerated.pop(id(key), None) is None and isinstance(key, str | bytes):
            name = os.fsdecode(key)
            log.write(log.OWN_VARIABLE if _is_own(name) else log.VARIABLE, name)
        return get(self, key)

    log.replace(environ, "__iter__", __iter__)
    log.replace(environ, "__getitem__", __getitem__)


def _is_own(name: str) -> bool:
    """Whether the user's code read it, or passed its name to a library such as decouple."""
    for depth, frame in enumerate(callers.frames()):
        if depth == 0 and name.startswith("RAY_"):
            return not f"{callers.module(frame)}.".startswith(("ray.", "ray_ckpt."))
        if callers.is_own(frame):
            return depth == 0 or name in frame.f_code.co_consts
        if depth == 8:
            break
    return False


def _log_settings() -> None:
    """pydantic's settings classes copy the whole environment, but know which names they take."""
    for frame, _ in zip(callers.frames(), range(6), strict=False):
        module = callers.module(frame)
        variables = frame.f_locals if module.startswith("pydantic") else {}
        if module.startswith("pydantic_settings.") and hasattr(variables.get("self"), "env_prefix"):
            return _log_source(variables["self"])
        if module.endswith(".env_settings") and "settings" in variables:  # pydantic 1
            delimiter = variables["self"].env_nested_delimiter or ""
            for field in variables["settings"].__fields__.values():
                for name in field.field_info.extra["env_names"]:
                    log.write(log.SETTING, name, delimiter)
            return None


def _log_source(source: Any) -> None:
    delimiter = getattr(source, "env_nested_delimiter", None) or ""
    for field, info in source.settings_cls.model_fields.items():
        try:
            names = [name for _, name, _ in source._extract_field_info(info, field)]
        except Exception:  # a release without that method: count all that it could take
            return log.write(log.SETTING, "", "*")
        for name in names:
            log.write(log.SETTING, name, delimiter)
