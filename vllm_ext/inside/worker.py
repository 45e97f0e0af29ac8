"""What each rank does for us. The frontend calls these between two steps of the engine."""

from typing import Any

from ray_ckpt.workloads.server.inside import credentials, kv_cache
from vllm_ext.inside import private


def install() -> None:
    """The owner calls this in every process."""
    for function in (private.missing_kv_field, clear_cache, activate):
        private.add_to_workers(function)


def clear_cache(worker: Any, keep: bool) -> None:
    private.synchronize(worker)
    keep = keep or private.has_constants_in_kv_cache(worker)
    kv_cache.clear(() if keep else private.kv_tensors(worker))
    private.synchronize(worker)


def activate(worker: Any, seed: int, env: dict[str, str | None]) -> None:
    private.set_seed(seed)
    credentials.set_environment(env)
