"""Enough for decoder-only models, with no quantization or speculative decoding."""

import torch

ALL = dict.fromkeys(  # looked up, and either not called or not needed
    ["init_cpu_memory_env", "get_scheduler_metadata", "silu_and_mul", "gelu_new"], lambda *_: None
)


def kernel(function):
    ALL[function.__name__] = function


def requests(rows, starts):
    """(place in the batch, row of the request's state, first token, end)"""
    starts = starts.tolist()
    return [(i, row, starts[i], starts[i + 1]) for i, row in enumerate(rows.tolist())]


@kernel
def rotary_embedding(positions, query, key, head_size, cache, neox, *_):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    rotated = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cache.shape[-1], cache, neox
    )
    for old, new in zip((query, key), rotated, strict=True):
        if old is not None:
            old.copy_(new)


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_):
    used = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[used], value[used]


@kernel
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, cap, *_
):
    assert causal and alibi is None and window == -1 and not cap
    for i, length, first, end in requests(lengths, starts):
        blocks = table[i, : -(-length // keys.shape[2])]
        k, v = (x[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for x in (keys, values))
        mask = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        out[first:end] = torch.nn.functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@kernel
def gather_block_table_cpu(table, out, rows, counts, _):
    for i, row in enumerate(rows.tolist()):
        out[i, : counts[row]] = table[row, : counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, row, first, end in requests(rows, starts) if enabled else ():
        at = positions[first:end]
        slots[first:end] = table[row, at // block_size] * block_size + at % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, following, rows, starts, tokens, prefill, computed):
    for _, row, first, end in requests(rows, starts):
        if computed[row] < prefill[row]:
            stop = computed[row] + end - first
            ids[first:end] = tokens[row, computed[row] : stop]
            following[0, row] = tokens[row, stop] if stop < prefill[row] else 0


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for i, row, first, end in requests(rows, starts):
        lengths[i] = computed[row] + end - first
        positions[first:end] = torch.arange(computed[row], lengths[i])


@kernel
def combine_sampled_and_draft_tokens_cpu(
    ids, rows, last, starts, lengths, prefill, _drafts, _sums, logits, _new
):
    assert logits == len(rows)
    for i, row, _, end in requests(rows, starts):
        if lengths[i] > prefill[row]:
            ids[end - 1] = last[row, 0]
    return starts[1 : logits + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, counts, sampled, kept, rejected, starts, tokens, total):
    for i, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[i, : kept[i]].tolist():
            last[row] = tokens[row, total[row]] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        computed[row] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


@kernel
def get_prompt_logprobs_token_ids_cpu(size, starts, rows, computed, tokens):
    out = torch.zeros(size, dtype=torch.int64)
    for _, row, first, end in requests(rows, starts):
        following = tokens[row, computed[row] + 1 :][: end - first]
        out[first : first + len(following)] = following
    return out


@kernel
def apply_logit_bias_cpu(
    logits, rows, positions, n_allowed, allowed, n_bias, biased, bias, least, n_stop, _, stop, __
):
    for line, row, position in zip(logits, rows.tolist(), positions, strict=False):
        if n_allowed[row]:
            line += torch.full_like(line, -torch.inf).index_fill_(
                0, allowed[row, : n_allowed[row]].long(), 0
            )
        line[biased[row, : n_bias[row]]] += bias[row, : n_bias[row]]
        if position + 1 < least[row]:
            line[stop[row, : n_stop[row]]] = -torch.inf


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, scale, *_):
    out = logits.argmax(-1)
    for i, row in enumerate(rows.tolist()):
        if temperatures[row]:
            generator = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[i]))))
            noise = torch.empty(logits.shape[1]).exponential_(generator=generator).log()
            out[i] = (logits[i] / (temperatures[row] if scale else 1) - noise).argmax()
    return out
