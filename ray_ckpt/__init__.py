"""Snapshot a warm inference replica, and restore it in about a second."""

# Helper processes and the restore path import this package, so it loads nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_ckpt.errors import CheckpointError
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.pool.engines import Pool
    from ray_ckpt.serve.decorator import checkpointable
    from ray_ckpt.workloads.python.engine import Engine
    from ray_ckpt.workloads.python.mixin import CheckpointMixin

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "CheckpointInfo",
    "CheckpointMixin",
    "Engine",
    "Pool",
    "checkpointable",
]

_HOMES = {
    "CheckpointError": "errors",
    "CheckpointInfo": "lifecycle.info",
    "CheckpointMixin": "workloads.python.mixin",
    "Engine": "workloads.python.engine",
    "Pool": "pool.engines",
    "checkpointable": "serve.decorator",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)
