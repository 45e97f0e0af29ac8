"""The flags and environment variables of SGLang that a snapshot cannot support."""

import os
from collections.abc import Mapping

from ray_ckpt.workloads.server import refusals
from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags

FIELDS = refusals.fields_in(
    {
        refusals.SEVERAL_NODES: "nnodes node_rank dist_init_addr elastic_ep_backend",
        "runs schedulers that cannot all be paused at the same step": (
            "pp_size enable_dp_attention_local_control_broadcast"
        ),
        refusals.MOVES_EXPERTS: "enable_eplb",
        "lets ranks map each other's weights, which a sleep could then not free": (
            "dwdp_size dense_dwdp_size shared_experts_dwdp_size"
        ),
        refusals.OTHER_HTTP_SERVER: (
            "tokenizer_worker_num enable_http2 enable_ssl_refresh grpc_mode smg_grpc_mode use_ray "
            "encoder_only"
        ),
        refusals.OWN_PORT: (
            "grpc_port sidecar gated_launch_port kv_events_config load_publish_endpoint "
            "enable_forward_pass_metrics decoupled_spec_role "
            "remote_instance_weight_loader_start_seed_via_transfer_engine"
        ),
        refusals.CONNECTIONS: (
            "disaggregation_mode language_only tool_server hicache_storage_backend enable_lmcache "
            "enable_flexkv enable_unified_cache_external_linker enable_mm_global_cache"
        ),
        "takes its weights from another process": (
            "weight_cache_mode checkpoint_engine_wait_weights_before_ready modelexpress_config "
            "remote_instance_weight_loader_seed_instance_ip"
        ),
        refusals.OWN_GPU_MEMORY: "enable_memory_saver checkpoint_prepare_on_startup",
        refusals.HOST_KV_CACHE: "enable_hierarchical_cache enable_hisparse",
        "does work at start-up that a restore would skip": (
            "delete_ckpt_after_loading debug_tensor_dump_input_file modelopt_export_path "
            "modelopt_checkpoint_save_path"
        ),
        "keeps a file open that every copy would write to in private": "export_metrics_to_file",
        refusals.SHARED_GPU_MEMORY: "keep_mm_feature_on_device",
        refusals.SECRET: "enable_watermark watermark_config",
    }
)
# With these, ranks on GPUs share memory outside NCCL. That allows a sleep, but no snapshot.
SHARING_FIELDS = (
    *("enable_symm_mem", "enable_torch_symm_mem", "enable_nccl_nvls", "enable_mscclpp"),
    *("flashinfer_allreduce_fusion_backend", "enable_flashinfer_allreduce_fusion"),
    *("moe_a2a_backend", "speculative_moe_a2a_backend"),
    *("enable_kv_cache_sharding", "enable_layernorm_sp"),
)
SHARING_VARIABLES = (
    "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE",
    "SGLANG_GEMMA4_AR_FUSION",
    "SGLANG_K3_AR_FUSION",
)
# The values with which a field of those tables does no harm.
_ALLOWED = {
    **dict.fromkeys(("nnodes", "pp_size"), ("1",)),
    **dict.fromkeys(("dwdp_size", "dense_dwdp_size", "shared_experts_dwdp_size"), ("1",)),
    **dict.fromkeys(("disaggregation_mode", "decoupled_spec_role"), ("null",)),
    **dict.fromkeys(("moe_a2a_backend", "speculative_moe_a2a_backend"), ("none",)),
    "tokenizer_worker_num": ("1",),
    "node_rank": ("0",),
    "weight_cache_mode": ("off",),
}
VARIABLES = {
    "SGLANG_RUST_SERVER": refusals.OTHER_HTTP_SERVER,
    "SGLANG_GRPC_PORT": refusals.OWN_PORT,
    "SGLANG_USE_CUDA_IPC_TRANSPORT": refusals.SHARED_GPU_MEMORY,
    "SGLANG_USE_MODELSCOPE": refusals.NO_REVISION,
}


def asks_for_sharing(flags: Flags, env: Mapping[str, str]) -> str | None:
    """The name of a flag or variable that makes ranks share GPU memory, if one is given."""
    if flag := refusals.first_turned_on(flags, SHARING_FIELDS, _ALLOWED):
        return flag.name
    return next((name for name in SHARING_VARIABLES if refusals.is_on(env, name)), None)


def check(flags: Flags, env: Mapping[str, str]) -> None:
    """Raises Declined, naming the flag as the user spelt it."""
    refusals.check_fields(flags, FIELDS, _ALLOWED)
    refusals.check_variables(env, VARIABLES)
    if any(target != "stdout" for target in flags.values("log_requests_target")):
        raise Declined(
            "--log-requests-target keeps a file open that every copy would write to in private."
        )
    if (transport := flags.text("mm_feature_transport")) not in (None, "cpu"):
        raise Declined(f"--mm-feature-transport {transport} {refusals.SHARED_GPU_MEMORY}.")
    if (device := flags.text("device") or "cpu").partition(":")[0] not in ("cpu", "cuda"):
        raise Declined(f"--device {device} has no checkpoint interface.")
    if os.path.exists(os.path.join(flags.model(), "model_index.json")):
        raise Declined(f"{flags.model()} is a diffusion model.")
