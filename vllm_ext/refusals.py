"""The flags and variables of vLLM that a snapshot cannot honour."""

import os
from collections.abc import Mapping

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags
from ray_ckpt.workloads.server.refusals import SHARES, check_fields, check_variables, several_gpus

_OTHER_FRONTEND = "replaces the single HTTP server that takes over the port"
_FIELDS = {
    "spreads the server over several nodes": "nnodes node_rank enable_elastic_ep",
    "runs engines that cannot be stopped in step": (
        "pipeline_parallel_size prefill_context_parallel_size data_parallel_size "
        "data_parallel_rank data_parallel_start_rank data_parallel_external_lb "
        "data_parallel_hybrid_lb data_parallel_multi_port_external_lb enable_fault_tolerance"
    ),
    _OTHER_FRONTEND: "headless grpc uds enable_ssl_refresh",
    "opens a port of its own": "grpc_port kv_events_config ec_events_config",
    "keeps connections to other servers": (
        "kv_transfer_config ec_transfer_config weight_transfer_config tool_server"
    ),
    "manages GPU memory in its own way": (
        "enable_sleep_mode enable_cumem_allocator checkpoint_prepare_on_startup"
    ),
    "keeps a KV cache in host memory, which would be stored": "kv_offloading_size",
    "ties the server to this node's GPUs or cores": "device_ids numa_bind",
    "holds a secret that would enter the snapshot": "watermark_config",
}
# The values with which these fields do no harm.
_ALLOWED: dict[str, tuple[tuple[object, ...], str]] = {
    "api_server_count": ((1,), _OTHER_FRONTEND),
    "distributed_executor_backend": (("mp", "uni"), "runs workers outside the server's processes"),
    "mm_tensor_ipc": (("direct_rpc",), SHARES),
    "enable_extensible_kv_cache": ((False,), "hides the KV cache from us, so it would be stored"),
}
_REMOTE_WEIGHTS = ("ipc_cache", "modelexpress", "tensorizer")
_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": _OTHER_FRONTEND,
    "VLLM_USE_MODELSCOPE": "names models whose revision cannot be resolved",
    "VLLM_MODEL_REDIRECT_PATH": "names models whose revision cannot be resolved",
    "PROMETHEUS_MULTIPROC_DIR": "keeps metrics in files that every copy would share",
}


def on_several_gpus(flags: Flags) -> bool:
    return flags.values.get("tensor_parallel_size", 1) > 1 and os.path.exists("/dev/nvidiactl")


def check(flags: Flags, env: Mapping[str, str], multi_gpu: bool) -> None:
    """Raises Declined, naming the flag as the user spelt it."""
    check_fields(flags, _FIELDS)
    check_variables(env, _VARIABLES)
    values = flags.values
    for field, (allowed, why) in _ALLOWED.items():
        if field in values and values[field] not in allowed:
            raise Declined(f"{flags.spelling(field)} {why}.")
    if values.get("load_format") in _REMOTE_WEIGHTS:
        raise Declined(f"--load-format {values['load_format']} takes its weights from elsewhere.")
    if "middleware" in values and env.get("VLLM_API_KEY"):
        raise Declined(
            "--middleware may read VLLM_API_KEY at start-up, and a snapshot is taken without it. "
            "Pass the key as --api-key."
        )
    if on_several_gpus(flags) and not multi_gpu:
        raise several_gpus(flags, "tensor_parallel_size")
