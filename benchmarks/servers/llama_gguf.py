"""Writes a Llama shape with random BF16 weights as a GGUF file, for llama.cpp."""

from pathlib import Path

from benchmarks.servers import llama_model

_NAMES = {  # a part of a tensor's name in Transformers, and in GGUF
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{it}_proj": f"attn_{it}" for it in "qkv"},
    **{f"mlp.{it}_proj": f"ffn_{it}" for it in ("gate", "up", "down")},
}


def write(path: Path, shape: str, layers: int) -> None:
    import gguf
    import numpy
    import torch

    config = llama_model.configuration(shape, layers)
    file = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])

    # Any text can be spelt in bytes. The other tokens are numbers.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    numbers = [f"[{number}]" for number in range(len(tokens), config["vocab_size"])]
    file.add_tokenizer_model("llama")
    file.add_token_list(tokens + numbers)
    file.add_token_scores([0.0] * config["vocab_size"])
    file.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(numbers))

    sizes = {name: size for part in llama_model.files(config) for name, size in part.items()}
    for name, size in sizes.items():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        kind = gguf.GGMLQuantizationType["F32" if len(size) == 1 else "BF16"]
        width = numpy.dtype("float32" if len(size) == 1 else "int16")
        file.add_tensor_info(name, size, width, width.itemsize * int(numpy.prod(size)), kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    torch.manual_seed(0)
    for size in sizes.values():
        tensor = torch.empty(size, device="cuda" if torch.cuda.is_available() else "cpu")
        tensor.normal_(float(len(size) == 1), 0.02)
        tensor = tensor if len(size) == 1 else tensor.bfloat16().view(torch.int16)
        file.write_tensor_data(tensor.cpu().numpy())
    file.close()
    unfinished.rename(path)
