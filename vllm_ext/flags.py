"""The flags of `vllm serve` that the launcher reads. vLLM gets all others as they were typed."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.flags import Flags, FlagTable, flag_for, read
from vllm_ext import refusals

TLS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
PER_LAUNCH = ("host", "port", "api_key", "hf_token", *TLS)

# The extensible KV cache is not allocated through our library, so a snapshot would store it.
NO_EXTENSIBLE_CACHE = {"--no-enable-extensible-kv-cache": "enable_extensible_kv_cache"}

TABLE = FlagTable(
    fields={
        *PER_LAUNCH,
        *refusals.FIELDS,
        *("model", "tokenizer", "hf_config_path", "generation_config", "spec_model"),
        *("revision", "tokenizer_revision", "code_revision", "download_dir", "load_format"),
        *("speculative_config", "lora_modules", "default_mm_loras", "served_model_name"),
        *("tensor_parallel_size", "seed", "middleware", "otlp_traces_endpoint"),
        *("pipeline_parallel_size", "prefill_context_parallel_size", "all2all_backend"),
        *("data_parallel_size", "data_parallel_size_local", "gpu_memory_utilization"),
        "watermark",  # or it would be taken for an abbreviation of --watermark-config
    },
    aliases={
        "-tp": "tensor_parallel_size",
        "-pp": "pipeline_parallel_size",
        "-pcp": "prefill_context_parallel_size",
        "-dp": "data_parallel_size",
        "-dpl": "data_parallel_size_local",
        "-dpb": "data_parallel_backend",
        "-dpn": "data_parallel_rank",
        "-dpr": "data_parallel_start_rank",
        "-dpe": "data_parallel_external_lb",
        "-dph": "data_parallel_hybrid_lb",
        "-dpm": "data_parallel_multi_port_external_lb",
        "-n": "nnodes",
        "-r": "node_rank",
        "-asc": "api_server_count",
        "-sc": "speculative_config",
    },
    model_field="model",
    added_if_supported=NO_EXTENSIBLE_CACHE,
    none_words=("", "None"),
)


def parse(argv: Sequence[str]) -> Flags:
    if "--omni" in argv:
        raise Declined("--omni starts another server.")
    flags = read(argv, TABLE)
    if sum(1 for flag in flags.given("model") if flag.words) > 1:  # vLLM would not use the last
        raise WrongFlags("the command line names more than one model")
    return flags


def gpus_needed(words: Sequence[str]) -> int:
    """How many GPUs of a node these flags need to see. Raises WrongFlags if they are unclear."""
    flags = read(words, TABLE)
    per_engine = ranks_per_engine(flags)
    engines = flags.number("data_parallel_size", 1)
    if (nodes := flags.number("nnodes", 1)) > 1:
        return max(per_engine * engines // nodes, 1)
    if flags.given("data_parallel_rank"):  # each of the other engines has a command of its own
        engines = 1
    return max(per_engine * flags.number("data_parallel_size_local", engines), 1)


def memory_share(words: Sequence[str]) -> float | None:
    """The share of each GPU's memory that these flags give to vLLM, if they state one."""
    with suppress(WrongFlags, ValueError):  # vLLM says what is wrong, when it starts
        share = float(read(words, TABLE).text("gpu_memory_utilization") or "")
        return share if 0 < share <= 1 else None
    return None


def ranks_per_engine(flags: Flags) -> int:
    """With data parallelism, vLLM runs several of its engines, each with this many workers."""
    return (
        flags.number("tensor_parallel_size", 1)
        * flags.number("pipeline_parallel_size", 1)
        * flags.number("prefill_context_parallel_size", 1)
    )


def members(flags: Flags, field: str) -> dict[str, str]:
    """The text members of a JSON flag. Any `--flag.key value` replaces the whole JSON object."""
    if dotted := [flag for flag in flags.given(field) if flag.member]:
        return {flag.member: "".join(flag.values).strip('"') for flag in dotted}
    try:
        decoded = msgspec.json.decode(flags.text(field) or "{}", type=dict)
    except msgspec.DecodeError:
        raise WrongFlags(f"{flag_for(field)} takes a JSON object") from None
    return {key: value for key, value in decoded.items() if isinstance(value, str)}
