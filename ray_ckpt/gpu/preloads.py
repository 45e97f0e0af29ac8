"""The GPU libraries that a new engine gets preloaded, and the variables that go with them."""

import enum
import glob
from collections.abc import Mapping
from typing import NamedTuple

from ray_ckpt.gpu import devices, nccl_settings
from ray_ckpt.gpu.ties import MARKER
from ray_ckpt.native import library_path


class AllocatorUse(enum.IntEnum):
    """Which GPU memory the allocator library serves. Other processes cannot map that memory."""

    NOT_LOADED = 0
    NONE = 1  # it only watches what the engine shares
    ONLY_TORCH = 2  # PyTorch's tensors, except those that it allocates for a CUDA graph
    ALL = 3


class Preloads(NamedTuple):
    libraries: list[str]
    variables: dict[str, str]


def for_sleep(env: Mapping[str, str], use: AllocatorUse) -> Preloads:
    """What an engine needs to sleep. Of NCCL's variables, those that `env` has are left out."""
    if not devices.find(env):
        return Preloads([], {})
    if use is AllocatorUse.NOT_LOADED:
        return Preloads([library_path("sharing")], {})
    variables = {} if use is AllocatorUse.NONE else _absent(nccl_settings.FOR_SLEEP, env)
    if use is not AllocatorUse.ALL:
        variables["RAY_CKPT_GPU_MEMORY"] = "none" if use is AllocatorUse.NONE else "torch"
    return Preloads([*devices.preload(env), library_path("sharing")], variables)


def for_capture(env: Mapping[str, str], private_network: bool) -> Preloads:
    """What an engine needs to be captured. Its ranks, if it has any, need a private network."""
    libraries, variables = for_sleep(env, AllocatorUse.ALL)
    if private_network:
        variables |= _absent(nccl_settings.ON_LOOPBACK, env)
        if (gpus := devices.find(env)) and len(gpus.visible) > 1:
            variables |= _absent(nccl_settings.FOR_SNAPSHOTS, env)
    return Preloads(libraries, variables)


def after_conflict(use: AllocatorUse, run_dir: str) -> AllocatorUse:
    """What to try when an engine did not work with this `use`. `run_dir` is its run folder."""
    has_ranks = glob.glob(MARKER.format(pid="*", kind="*"), root_dir=run_dir)
    return AllocatorUse.ONLY_TORCH if use is AllocatorUse.ALL and has_ranks else AllocatorUse.NONE


def _absent(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in env}
