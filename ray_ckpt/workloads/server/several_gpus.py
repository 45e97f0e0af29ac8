"""Decides how a server with ranks on several GPUs runs. There are two ways.

As it is: it starts cold with all of its own transports. It can sleep, but only to standby, because
its ranks share GPU memory, which the driver cannot checkpoint.

For snapshots: whatever shares GPU memory outside NCCL is turned off. NCCL keeps its fast
transports, since the lifecycle suspends its communicators for a checkpoint.
"""

import os
from collections.abc import Mapping

import msgspec

from ray_ckpt.errors import NotCapturable
from ray_ckpt.gpu import devices, nccl_settings, proof

# This variable is set in a server that runs for snapshots. It turns on our hooks for that.
FOR_SNAPSHOTS = "RAY_CKPT_FOR_SNAPSHOTS"


class Changes(msgspec.Struct, frozen=True, kw_only=True):
    """What has to change in one launch before a snapshot can be made of its ranks."""

    flags: list[str]  # to add
    env: dict[str, str]  # to set, besides the variables that every server needs
    turned_off: str  # the server's own features that these changes turn off, for the log
    conflict: str | None  # a flag with which the user has asked for one of those features

    def variables(self) -> dict[str, str]:
        return {**nccl_settings.FOR_SNAPSHOTS, "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1", **self.env}

    def describe(self) -> str:
        nccl = " ".join(f"{name}={value}" for name, value in nccl_settings.FOR_SNAPSHOTS.items())
        return f"For snapshots of several GPUs, these are off: {self.turned_off}. NCCL has {nccl}."


def are_visible(env: Mapping[str, str]) -> bool:
    """Whether a server with this environment may find a GPU, even one that NVML does not list."""
    if env.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    return os.path.exists("/dev/nvidiactl") or devices.find(env) is not None


def why_as_it_is(
    changes: Changes, env: Mapping[str, str], ranks: int, is_opted_in: bool
) -> NotCapturable | None:
    """Return why the server must run as it is, or None if it can run for snapshots."""
    problems = []
    steps = []
    if conflict := changes.conflict or _conflicting_variable(changes, env):
        problems.append(
            f"{conflict} turns on something that a snapshot of several GPUs cannot keep"
        )
        steps.append("leave that out")
    if not (is_opted_in or proof.has_passed(env, ranks)):
        problems.append(f"this node has not yet shown that it can restore {ranks} ranks")
        steps.append(f"run `ray-ckpt doctor --gpus {ranks}` on this node")
    if not problems:
        return None
    return NotCapturable(
        f"{', and '.join(problems)}.", fix=f"For snapshots, {' and '.join(steps)}."
    )


def _conflicting_variable(changes: Changes, env: Mapping[str, str]) -> str | None:
    for name, needed in changes.variables().items():
        if (given := env.get(name, "").strip()) not in ("", needed):
            return f"{name}={given}"
    return None
