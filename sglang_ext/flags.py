"""The flags of SGLang that the launcher reads. SGLang gets all others as they were typed."""

from collections.abc import Sequence

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags, FlagTable, read
from sglang_ext import refusals

SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")
TLS = ("ssl_certfile", "ssl_keyfile", "ssl_keyfile_password", "ssl_ca_certs")
PER_LAUNCH = ("host", "port", "random_seed", *SECRETS, *TLS)
REVISIONS = ("revision", "speculative_draft_model_revision")
STORAGE_CREDENTIALS = "hicache_storage_backend_extra_config"

# On a GPU, SGLang 0.5 would otherwise send image features through CUDA IPC.
FEATURES_THROUGH_CPU = {"--mm-feature-transport=cpu": "mm_feature_transport"}
# These turn off SGLang's own collectives, which share GPU memory between ranks.
NO_OWN_COLLECTIVES = {
    "--disable-custom-all-reduce": "disable_custom_all_reduce",
    "--enforce-disable-flashinfer-allreduce-fusion": "enforce_disable_flashinfer_allreduce_fusion",
}

TABLE = FlagTable(
    fields={
        *PER_LAUNCH,
        *REVISIONS,
        STORAGE_CREDENTIALS,
        *refusals.FIELDS,
        *refusals.SHARING_FIELDS,
        *("dp_size", "attn_dp_size", "enable_dp_attention"),
        *("model_path", "tokenizer_path", "speculative_draft_model_path", "lora_paths"),
        *("download_dir", "tp_size", "device", "enable_trace", "otlp_traces_endpoint"),
        *("mm_feature_transport", "log_requests_target", "base_gpu_id", "gpu_id_step"),
        "log_requests",  # or it would be taken for an abbreviation of --log-requests-target
    },
    aliases={
        "--tensor-parallel-size": "tp_size",
        "--pipeline-parallel-size": "pp_size",
        "--data-parallel-size": "dp_size",
        "--attention-data-parallel-size": "attn_dp_size",
        "--nccl-init-addr": "dist_init_addr",
        "--kda-dwdp-size": "dense_dwdp_size",
        "--enable-hicache": "enable_hierarchical_cache",
        "--model": "model_path",
        "--speculative-draft-model": "speculative_draft_model_path",
    },
    model_field="model_path",
    added_if_supported=FEATURES_THROUGH_CPU | NO_OWN_COLLECTIVES,
)


def parse(argv: Sequence[str]) -> Flags:
    """Drops the flags that `sglang serve` has and `python -m sglang.launch_server` lacks."""
    words = []
    rest = iter(argv)
    for word in rest:
        name, equals, kind = word.partition("=")
        if word == "--dry-run":
            raise Declined("--dry-run starts no server.")
        if name != "--model-type":
            words.append(word)
        elif (kind := kind if equals else next(rest, "")) not in ("auto", "llm"):
            raise Declined(f"--model-type {kind} is not SGLang's language model server.")
    return read(words, TABLE)


def gpus_needed(words: Sequence[str]) -> int:
    """How many GPUs of a node these flags need to see. Raises WrongFlags if they are unclear.

    That includes the GPUs which --base-gpu-id and --gpu-id-step make SGLang skip.
    """
    flags = read(words, TABLE)
    stages = flags.number("pp_size", 1)
    nodes = max(flags.number("nnodes", 1), 1)
    ranks_per_stage = flags.number("tp_size", 1) // max(nodes // max(stages, 1), 1)
    stages_here = max(stages // nodes, 1)
    step = flags.number("gpu_id_step", 1)
    last_gpu = (
        flags.number("base_gpu_id", 0)
        + (whole_models(flags) - 1) * ranks_per_stage * stages_here * step
        + (stages_here - 1) * ranks_per_stage
        + (ranks_per_stage - 1) * step
    )
    return max(last_gpu + 1, 1)


def whole_models(flags: Flags) -> int:
    """How many times SGLang loads the model. DP attention only divides the ranks of one."""
    return 1 if flags.given("enable_dp_attention") else flags.number("dp_size", 1)
