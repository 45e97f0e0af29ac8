"""The flags and environment variables of vLLM that a snapshot cannot support."""

import re
from collections.abc import Mapping

from ray_ckpt.workloads.server import refusals
from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags

FIELDS = refusals.fields_in(
    {
        refusals.SEVERAL_NODES: "nnodes node_rank enable_elastic_ep",
        "divides the data-parallel engines among several servers": (
            "data_parallel_rank data_parallel_start_rank data_parallel_external_lb "
            "data_parallel_hybrid_lb data_parallel_multi_port_external_lb"
        ),
        "runs engines that cannot all be paused at the same step": "enable_fault_tolerance",
        refusals.MOVES_EXPERTS: "enable_eplb",
        "runs workers outside the server's processes": (
            "distributed_executor_backend data_parallel_backend"
        ),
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
    **dict.fromkeys(("nnodes", "api_server_count"), ("1",)),
    "data_parallel_backend": ("mp",),
    "node_rank": ("0",),
    "distributed_executor_backend": ("mp", "uni"),
    "mm_tensor_ipc": ("direct_rpc",),
}
_FIXES = {
    "enable_sleep_mode": (
        "Drop the flag. To free the GPU without it, run `ray-ckpt suspend PID` in place of POST "
        "/sleep and `ray-ckpt resume PID` in place of POST /wake_up, or let `ray-ckpt gateway` "
        "swap the models."
    ),
}
_REMOTE_WEIGHTS = ("ipc_cache", "modelexpress", "tensorizer")
VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": refusals.OTHER_HTTP_SERVER,
    "VLLM_USE_MODELSCOPE": refusals.NO_REVISION,
    "VLLM_MODEL_REDIRECT_PATH": refusals.NO_REVISION,
    "PROMETHEUS_MULTIPROC_DIR": "keeps metrics in files that every copy would share",
}
NCCL_ALL_TO_ALL = "allgather_reducescatter"
# The first two are members of --compilation-config, which may be JSON, YAML or a dotted flag.
_SHARING_SWITCH = re.compile(
    r"(fuse[-_]allreduce[-_]rms|fuse[-_]gemm[-_]comms)\W+(?:true|yes|on|1)\b"
    r"|(--no[-_]disable[-_]custom[-_]all[-_]reduce)",
    re.IGNORECASE,
)


def asks_for_sharing(flags: Flags) -> str | None:
    """The name of a setting that makes ranks share GPU memory outside NCCL, if one is given.

    That allows a sleep, but no snapshot.
    """
    allowed = {"all2all_backend": (NCCL_ALL_TO_ALL, "naive", "auto")}
    if flag := refusals.first_turned_on(flags, allowed, allowed):
        return flag.name
    match = _SHARING_SWITCH.search(" ".join(flags.words()))
    return match[1] or match[2] if match else None


def check(flags: Flags, env: Mapping[str, str]) -> None:
    """Raises Declined, naming the flag as the user spelt it."""
    refusals.check_fields(flags, FIELDS, _ALLOWED, _FIXES)
    refusals.check_variables(env, VARIABLES)
    load_format = flags.text("load_format") or ""
    if load_format.lower() in _REMOTE_WEIGHTS:
        raise Declined(f"--load-format {load_format} takes its weights from elsewhere.")
    if flags.given("middleware") and env.get("VLLM_API_KEY"):
        raise Declined(
            "--middleware may read VLLM_API_KEY at start-up, and a snapshot is taken without it.",
            fix="Pass the key as --api-key.",
        )
    _check_data_parallelism(flags)


def _check_data_parallelism(flags: Flags) -> None:
    engines = flags.number("data_parallel_size", 1)
    if flags.number("data_parallel_size_local", engines) != engines:
        name = flags.given("data_parallel_size_local")[-1].name
        raise Declined(f"{name} {refusals.SEVERAL_NODES}.")
    if engines > 1 and not flags.text("api_server_count"):
        raise Declined(
            f"{flags.given('data_parallel_size')[-1].name} makes vLLM run {engines} HTTP servers, "
            "and ray-ckpt can control only one.",
            fix="Add --api-server-count 1.",
        )
