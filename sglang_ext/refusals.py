"""The flags and variables that a snapshot cannot honour."""

import os
from collections.abc import Mapping

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags
from ray_ckpt.workloads.server.refusals import SHARES, check_fields, check_variables, several_gpus

_FIELDS = {
    "spreads the server over several nodes": "nnodes node_rank dist_init_addr elastic_ep_backend",
    "runs schedulers that cannot be stopped in step": (
        "pp_size dp_size attn_dp_size enable_dp_attention"
    ),
    "replaces the single HTTP server that takes over the port": (
        "tokenizer_worker_num enable_http2 enable_ssl_refresh grpc_mode smg_grpc_mode use_ray "
        "encoder_only"
    ),
    "opens a port or socket of its own": (
        "grpc_port sidecar gated_launch_port kv_events_config load_publish_endpoint "
        "enable_forward_pass_metrics decoupled_spec_role "
        "remote_instance_weight_loader_start_seed_via_transfer_engine"
    ),
    "keeps connections to other servers": (
        "disaggregation_mode language_only tool_server hicache_storage_backend enable_lmcache "
        "enable_flexkv enable_unified_cache_external_linker enable_mm_global_cache"
    ),
    "takes its weights from another process": (
        "weight_cache_mode checkpoint_engine_wait_weights_before_ready modelexpress_config "
        "remote_instance_weight_loader_seed_instance_ip"
    ),
    "manages GPU memory in its own way": "enable_memory_saver checkpoint_prepare_on_startup",
    "keeps a KV cache in host memory, which would be stored": (
        "enable_hierarchical_cache enable_hisparse"
    ),
    "acts once, at start-up": (
        "delete_ckpt_after_loading debug_tensor_dump_input_file modelopt_export_path "
        "modelopt_checkpoint_save_path"
    ),
    "keeps a file open that every copy would write to in private": "export_metrics_to_file",
    SHARES: "keep_mm_feature_on_device",
    "holds a secret that would enter the snapshot": "enable_watermark watermark_config",
}
# With several GPUs. On one, SGLang ignores them.
_BETWEEN_RANKS = {
    SHARES: (
        "enable_symm_mem enable_torch_symm_mem enable_nccl_nvls enable_mscclpp "
        "flashinfer_allreduce_fusion_backend moe_a2a_backend speculative_moe_a2a_backend"
    )
}
_VARIABLES = {
    "SGLANG_RUST_SERVER": "replaces the single HTTP server that takes over the port",
    "SGLANG_GRPC_PORT": "opens a port of its own",
    "SGLANG_USE_CUDA_IPC_TRANSPORT": SHARES,
    "SGLANG_USE_MODELSCOPE": "names models whose revision cannot be resolved",
}


def on_several_gpus(flags: Flags) -> bool:
    device = flags.values.get("device") or ("cuda" if os.path.exists("/dev/nvidiactl") else "cpu")
    return bool(flags.values.get("tp_size", 1) > 1 and device != "cpu")


def check(flags: Flags, env: Mapping[str, str], multi_gpu: bool) -> None:
    """Raises Declined, naming the flag as the user spelt it."""
    check_fields(flags, _FIELDS)
    check_variables(env, _VARIABLES)
    values = flags.values
    if any(target != "stdout" for target in values.get("log_requests_target", ())):
        raise Declined(
            "--log-requests-target keeps a file open that a copy would write in private."
        )
    if values.get("mm_feature_transport", "cpu") != "cpu":
        raise Declined(f"--mm-feature-transport {values['mm_feature_transport']} {SHARES}.")
    if values.get("device", "cpu").partition(":")[0] not in ("cpu", "cuda"):
        raise Declined(f"--device {values['device']} has no checkpoint interface.")
    if os.path.exists(os.path.join(values["model_path"], "model_index.json")):
        raise Declined(f"{values['model_path']} is a diffusion model.")
    if on_several_gpus(flags):
        if not multi_gpu:
            raise several_gpus(flags, "tp_size")
        check_fields(flags, _BETWEEN_RANKS)
