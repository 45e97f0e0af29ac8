"""A Ray Serve deployment of vLLM, from the same snapshots as vllm-fast-launch."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import deployment, flags_in
from ray_ckpt.serve.server_proxy import ServerProxy
from vllm_ext.launcher import VLLMBackend

__all__ = ["VLLM", "build"]


class _Replica(ServerProxy):
    backend = VLLMBackend()


VLLM = deployment(_Replica)


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `flags` lists the arguments of vllm-fast-launch."""
    return VLLM.bind(flags_in(args, _Replica))
