"""A chat model for llama-server that needs no download: a small Llama that writes letters."""

import string

import gguf
import numpy

from tests.support.tiny_model import CHAT_TEMPLATE

WIDTH = 64


def write(path):
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_lowercase]
    kinds = gguf.TokenType
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(2048)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(WIDTH)
    file.add_block_count(1)
    file.add_head_count(2)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_tokenizer_model("llama")
    file.add_token_list(tokens)
    file.add_token_scores([0.0] * len(tokens))
    file.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 26]
    )
    file.add_chat_template(CHAT_TEMPLATE)

    random = numpy.random.default_rng(0)

    def matrix(rows):
        return random.normal(0, WIDTH**-0.5, (rows, WIDTH)).astype("float32")

    head = 4 * matrix(len(tokens))
    head[:-26] = 0  # so that the likeliest token is always a letter
    tensors = {"token_embd": matrix(len(tokens)), "output": head}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = numpy.ones(WIDTH, "float32")
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = matrix(WIDTH)
    for name, tensor in tensors.items():
        file.add_tensor(f"{name}.weight", tensor)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
