"""A Ray Serve deployment of SGLang, from the same snapshots as sglang-fast-launch."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import application, deployment

__all__ = ["SGLang", "build"]

SGLang = deployment("sglang", "SGLang", ray_actor_options={"num_gpus": 1})


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `args` has the launcher's `flags`, and any options."""
    return application(SGLang, "sglang", args)
