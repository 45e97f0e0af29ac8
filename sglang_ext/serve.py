"""A Ray Serve deployment of SGLang, from the same snapshots as sglang-fast-launch."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import application, gpu_deployment

__all__ = ["SGLang", "build"]

SGLang = gpu_deployment("sglang", "SGLang")


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `args` has the launcher's `flags`, and any options."""
    return application(SGLang, "sglang", args)
