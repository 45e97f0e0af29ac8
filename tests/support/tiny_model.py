"""A chat model that needs no download: a two-layer Llama with one token for each character."""

import json
import string

import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*SPECIAL, *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]
WIDTH, LAYERS = 128, 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "chat_template": CHAT_TEMPLATE,
    **dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=True)),
}


def write(folder, seed=0):
    """Writes the same model for the same seed, in the hub's format. Returns the folder."""
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(_weights(seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def _weights(seed):
    random, ones = numpy.random.default_rng(seed), numpy.ones(WIDTH)

    def matrix(rows):
        # At this scale every layer moves the output, so a wrong weight changes log-probabilities.
        return random.normal(0, WIDTH**-0.5, (rows, WIDTH))

    head = 2 * matrix(len(TOKENS))
    head[: len(SPECIAL)] = 0  # never the likeliest token, so a greedy answer does not end early
    weights = {"lm_head": head, "model.embed_tokens": matrix(len(TOKENS)), "model.norm": ones}
    for number in range(LAYERS):
        layer = {f"self_attn.{name}_proj": matrix(WIDTH) for name in "qkvo"}
        layer |= {f"mlp.{name}_proj": matrix(WIDTH) for name in ("gate", "up", "down")}
        layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
        weights |= {f"model.layers.{number}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value.astype(numpy.float32) for name, value in weights.items()}
