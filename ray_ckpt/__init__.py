"""Snapshot a warm inference replica, and restore it in about a second."""

# Helper processes and the restore path import this package, so it loads nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_ckpt.engine.api import Engine
    from ray_ckpt.engine.info import CheckpointInfo
    from ray_ckpt.engine.mixin import CheckpointMixin
    from ray_ckpt.errors import CheckpointError
    from ray_ckpt.serve.decorator import checkpointable

__version__ = "0.1.0"
__all__ = ["CheckpointError", "CheckpointInfo", "CheckpointMixin", "Engine", "checkpointable"]

_HOMES = {
    "CheckpointError": "errors",
    "CheckpointInfo": "engine.info",
    "CheckpointMixin": "engine.mixin",
    "Engine": "engine.api",
    "checkpointable": "serve.decorator",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)
