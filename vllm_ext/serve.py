"""A Ray Serve deployment of vLLM, from the same snapshots as vllm-fast-launch."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import application, gpu_deployment

__all__ = ["VLLM", "build"]

VLLM = gpu_deployment("vllm", "vLLM")


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `args` has the launcher's `flags`, and any options."""
    return application(VLLM, "vllm", args)
