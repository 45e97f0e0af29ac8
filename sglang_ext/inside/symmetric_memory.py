"""Stops SGLang's ranks from using symmetric GPU memory, which they do without any flag.

The driver cannot checkpoint memory that processes share, and may hang on it. Without it, SGLang
uses NCCL.
"""

import pkgutil
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray_ckpt.errors import NotCapturable
from sglang_ext.inside import private

_users: list[str] = []


def turn_off() -> None:
    if not private.in_scheduler():
        return
    hooks = {
        private.GATHERS_LOGITS: _disabled,
        private.PROBES_MULTICAST: _unsupported,
        private.SHARES_MEMORY: _noted,
    }
    for target, function in hooks.items():
        with suppress(ImportError, AttributeError):  # older releases lack some
            pkgutil.resolve_name(target)
            private.hook(target, function)


def refuse_if_used() -> None:
    """Refuse a model that allocated symmetric memory itself, as we cannot turn that off."""
    if _users:
        raise NotCapturable(
            f"{_users[0]} made symmetric GPU memory, which the driver cannot checkpoint."
        )


def _noted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    files = [frame.filename for frame in traceback.extract_stack()[:-1]]
    _users.append(next(name for name in reversed(files) if "hook_registry" not in name))
    return original(*args, **kwargs)


def _disabled(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "enabled": False})


def _unsupported(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return False
