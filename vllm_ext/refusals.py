"""The flags and environment variables of vLLM that a snapshot cannot support."""

import os
from collections.abc import Mapping

from ray_ckpt.workloads.server import refusals
from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags

FIELDS = refusals.fields_in(
    {
        refusals.SEVERAL_NODES: "nnodes node_rank enable_elastic_ep",
        "runs engines that cannot all be paused at the same step": (
            "pipeline_parallel_size prefill_context_parallel_size data_parallel_size "
            "data_parallel_rank data_parallel_start_rank data_parallel_external_lb "
            "data_parallel_hybrid_lb data_parallel_multi_port_external_lb enable_fault_tolerance"
        ),
        "runs workers outside the server's processes": "distributed_executor_backend",
        refusals.OTHER_HTTP_SERVER: "api_server_count headless grpc uds enable_ssl_refresh",
        refusals.OWN_PORT: "grpc_port kv_events_config ec_events_config",
        refusals.CONNECTIONS: (
            "kv_transfer_config ec_transfer_config weight_transfer_config tool_server"
        ),
        refusals.OWN_GPU_MEMORY: (
            "enable_sleep_mode enable_cumem_allocator checkpoint_prepare_on_startup"
        ),
        refusals.SHARED_GPU_MEMORY: "mm_tensor_ipc",
        refusals.HOST_KV_CACHE: "kv_offloading_size",
        "hides the KV cache from us, so it would be stored": "enable_extensible_kv_cache",
        "ties the server to this node's GPUs or cores": "device_ids numa_bind",
        refusals.SECRET: "watermark_config",
    }
)
# The values with which a field of that table does no harm.
_ALLOWED = {
    **dict.fromkeys(("nnodes", "pipeline_parallel_size", "data_parallel_size"), ("1",)),
    **dict.fromkeys(("prefill_context_parallel_size", "api_server_count"), ("1",)),
    "node_rank": ("0",),
    "distributed_executor_backend": ("mp", "uni"),
    "mm_tensor_ipc": ("direct_rpc",),
}
_REMOTE_WEIGHTS = ("ipc_cache", "modelexpress", "tensorizer")
VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": refusals.OTHER_HTTP_SERVER,
    "VLLM_USE_MODELSCOPE": refusals.NO_REVISION,
    "VLLM_MODEL_REDIRECT_PATH": refusals.NO_REVISION,
    "PROMETHEUS_MULTIPROC_DIR": "keeps metrics in files that every copy would share",
}


def on_several_gpus(flags: Flags) -> bool:
    return flags.number("tensor_parallel_size", 1) > 1 and os.path.exists("/dev/nvidiactl")


def check(flags: Flags, env: Mapping[str, str], multi_gpu: bool) -> None:
    """Raises Declined, naming the flag as the user spelt it."""
    refusals.check_fields(flags, FIELDS, _ALLOWED)
    refusals.check_variables(env, VARIABLES)
    load_format = flags.text("load_format") or ""
    if load_format.lower() in _REMOTE_WEIGHTS:
        raise Declined(f"--load-format {load_format} takes its weights from elsewhere.")
    if flags.given("middleware") and env.get("VLLM_API_KEY"):
        raise Declined(
            "--middleware may read VLLM_API_KEY at start-up, and a snapshot is taken without it.",
            fix="Pass the key as --api-key.",
        )
    if on_several_gpus(flags) and not multi_gpu:
        raise refusals.several_gpus(flags, "tensor_parallel_size")
