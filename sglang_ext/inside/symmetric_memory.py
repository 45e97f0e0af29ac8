"""Stops SGLang's ranks from using symmetric GPU memory, which they do without any flag.

The driver cannot checkpoint memory that processes share, and may hang on it. Without it, SGLang
uses NCCL.
"""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray_ckpt.workloads.server.inside import symmetric_memory
from sglang_ext.inside import private


def turn_off() -> None:
    if not private.in_scheduler():
        return
    symmetric_memory.watch()
    hooks = {private.GATHERS_LOGITS: _disabled, private.PROBES_MULTICAST: _unsupported}
    for target, function in hooks.items():
        with suppress(ImportError, AttributeError):  # older releases lack some
            pkgutil.resolve_name(target)
            private.hook(target, function)


def _disabled(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "enabled": False})


def _unsupported(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return False
