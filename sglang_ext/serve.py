"""A Ray Serve deployment of SGLang, from the same snapshots as sglang-fast-launch."""

from collections.abc import Mapping
from typing import Any

from ray_ckpt.serve.server_deployment import deployment, flags_in
from ray_ckpt.serve.server_proxy import ServerProxy
from sglang_ext.launcher import SGLangBackend

__all__ = ["SGLang", "build"]


class _Replica(ServerProxy):
    backend = SGLangBackend()


SGLang = deployment(_Replica)


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `flags` lists the arguments of sglang-fast-launch."""
    return SGLang.bind(flags_in(args, _Replica))
