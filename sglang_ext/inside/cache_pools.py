"""Finds SGLang's cache pools, whose content is dead once it is idle and has flushed its cache.

Written against SGLang 0.5.17 and 1.0.1. A buffer is listed here only if SGLang creates it as zeros
or leaves it uninitialised, and writes each slot before a request reads it. So zeros are what a
new server has there, in the padding slot too.

These are left out on purpose, and so a snapshot or a sleep keeps them: global scales, pointer and
index tables, LoRA adapters, DeepSeek V4's compression state (it starts as -inf), and the n-gram
context (it starts as the end-of-text token).
"""

import logging
import sys
from typing import Any, NamedTuple


class _Fields(NamedTuple):
    """The fields of a class, between spaces. Each has tensors or further pools, or is None."""

    required: str = ""  # a version that lacks one of these is declined
    optional: str = ""  # only some versions or settings have these


# A pool has the fields of its class and of all its base classes. Scales listed here are per token.
_POOLS = {
    "MHATokenToKVPool": _Fields(
        "k_buffer v_buffer",
        "k_scale_buffer v_scale_buffer native_k_scale_buffer native_v_scale_buffer "
        "dq_k_buffer dq_v_buffer",
    ),
    "MHATokenToKOnlyPool": _Fields("k_buffer"),
    "MLATokenToKVPool": _Fields("kv_buffer", "kv_scale_buffer"),
    "SWAKVPool": _Fields("full_kv_pool swa_kv_pool"),
    # Linear attention and Mamba, with the intermediate states of speculative decoding.
    "HybridLinearKVPool": _Fields("full_kv_pool", "mamba_pool"),
    "HybridReqToTokenPool": _Fields("mamba_pool", "mamba_ckpt_pool short_conv_pool"),
    "MambaPool": _Fields("mamba_cache"),
    "State": _Fields(
        "conv temporal",
        "replayssm_d replayssm_k replayssm_g replayssm_rawv replayssm_rawk replayssm_beta",
    ),
    "SpeculativeState": _Fields(
        "intermediate_ssm intermediate_conv_window",
        "intermediate_ssm_u intermediate_ssm_k intermediate_ssm_g",
    ),
    "MambaCheckpointPool": _Fields(optional="conv temporal"),
    "Int8CheckpointStore": _Fields(optional="qdata scale"),
    "ShortConvPool": _Fields(optional="conv_state intermediate_conv_state"),
    # Sparse attention, which also caches the keys of an index.
    "DSATokenToKVPool": _Fields(
        "index_k_with_scale_buffer", "_compress_tail_k _compress_tail_score"
    ),
    "QSATokenToKVPool": _Fields(optional="qsa_compressed_flat qsa_key_state_buffer_pool"),
    "SdsaTokenToKVPool": _Fields(optional="sdsa_index_k_flat"),
    "MiniMaxSparseKVPool": _Fields(optional="main_pool dense_pool index_kv_pool index_k_pool"),
    "MiniMaxM3Nvfp4IndexKPool": _Fields("k_buffer k_scale_buffer"),
    "MiniMaxM3Nvfp4MainKVPool": _Fields("k_buffer v_buffer k_scale_buffer v_scale_buffer"),
    "DeepSeekV4TokenToKVPool": _Fields(
        optional="swa_kv_pool c4_kv_pool c128_kv_pool c4_indexer_kv_pool unified_kv_pool "
        "kv_pools index_pools"
    ),
    "DeepSeekV4SingleKVPool": _Fields("kv_buffer"),
    "DeepSeekV4UnifiedKVPool": _Fields("kv_buffer", "kv_buffer_rope"),
    "DeepSeekV4IndexerPool": _Fields(
        optional="index_k_with_scale_buffer index_k_payload_buffer index_k_scale_buffer"
    ),
    "Ernie5_5TokenToKVPool": _Fields(optional="mla_kv_pool"),
}


def missing_field(scheduler: Any) -> str | None:
    """The first field that `tensors` needs and this scheduler lacks. Warns of what is kept."""
    try:
        found = _contents(scheduler)
    except AttributeError as error:
        return f"{type(error.obj).__name__}.{error.name}"
    log = logging.getLogger(__name__)
    kept = "so snapshots and sleeps will include it"
    if reason := _why_all_is_kept(found):
        log.warning("ray-ckpt cannot empty the KV cache, %s. It %s.", kept, reason)
        return None
    unknown = {type(it).__name__ for it in found if not _is_tensor(it) and not _known_classes(it)}
    for name in sorted(unknown):
        log.warning("ray-ckpt cannot empty a KV cache of the class %s, %s.", name, kept)
    if not unknown and not any(map(_is_tensor, found)):
        log.warning("ray-ckpt found no KV cache in SGLang. If there is one, it will be stored.")
    return None


def tensors(scheduler: Any) -> list[Any]:
    """The buffers of the model's pools, and of the draft model's."""
    found = _contents(scheduler)
    return [] if _why_all_is_kept(found) else list(filter(_is_tensor, found))


def scratch(scheduler: Any) -> list[Any]:
    """Those of `tensors` that only running requests use, and the prefix cache does not."""
    found = [
        getattr(pool, field, None)
        for pool in _contents(scheduler)
        for name in _known_classes(pool)
        for field in " ".join(_POOLS[name]).split()
        if field.startswith(("intermediate_", "dq_"))
    ]
    ids = {id(it) for value in found for it in (value if isinstance(value, list) else [value])}
    return [tensor for tensor in tensors(scheduler) if id(tensor) in ids]


def drop_image_embeddings() -> None:
    """Empty the vision encoder's cache. From 1.0 on, a flush of the prefix cache does that."""
    module = sys.modules.get("sglang.srt.managers.mm_utils")
    if (cache := getattr(module, "embedding_cache", None)) is not None:
        cache.clear()


def _why_all_is_kept(found: list[Any]) -> str | None:
    for pool in found:
        # Only a part of such a buffer has memory behind it, and a write to the rest would crash.
        if getattr(pool, "post_capture_active", False):
            return "is sized late, which SGLANG_ENABLE_POST_CAPTURE_KV_SIZING=0 turns off"
        # All pools then overlap in one buffer, in which some models keep a constant.
        if type(pool).__name__ == "RoutedKVCache":
            return "is in the one buffer of --enable-unified-memory"
    return None


def _contents(scheduler: Any) -> list[Any]:
    """Every pool and tensor, once. Raises AttributeError if a required field is missing."""
    found: dict[int, Any] = {}

    def add(value: Any) -> None:
        if isinstance(value, dict):
            add(list(value.values()))
        elif isinstance(value, list | tuple):
            for member in value:
                add(member)
        elif value is not None and id(value) not in found:
            found[id(value)] = value
            for name in _known_classes(value):
                add([getattr(value, field) for field in _POOLS[name].required.split()])
                add([getattr(value, field, None) for field in _POOLS[name].optional.split()])

    add(scheduler.token_to_kv_pool_allocator.get_kvcache())
    request_tables = [scheduler.req_to_token_pool]
    for runner in _draft_runners(scheduler):  # some use the model's pools, and have none
        add(getattr(runner, "token_to_kv_pool", None))
        request_tables.append(getattr(runner, "req_to_token_pool", None))
    # The usual table of requests contains only indexes. The hybrid one has the recurrent state.
    add([table for table in request_tables if _known_classes(table)])
    return list(found.values())


def _draft_runners(scheduler: Any) -> list[Any]:
    """One runner or several. Without a draft model, the list contains only None."""
    worker = getattr(scheduler.draft_worker, "draft_worker", None)
    return getattr(worker, "draft_runners", None) or [getattr(worker, "model_runner", None)]


def _known_classes(pool: Any) -> list[str]:
    return [base.__name__ for base in type(pool).__mro__ if base.__name__ in _POOLS]


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "data_ptr")
