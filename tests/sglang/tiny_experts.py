"""The tiny chat model as a mixture of experts, which DP attention is meant for."""

import json

import numpy
from safetensors.numpy import load_file, save_file

from tests.support import tiny_model
from tests.support.tiny_model import LAYERS, WIDTH

EXPERTS = 4
CONFIG = {
    **tiny_model.CONFIG,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "head_dim": WIDTH // 2,
    "num_experts": EXPERTS,
    # DP attention pads batches with arbitrary rows. On a CPU, the last bits of a result depend on
    # how many rows each expert gets, so every row goes to all of them.
    "num_experts_per_tok": EXPERTS,
    "moe_intermediate_size": WIDTH,
}


def write(folder):
    folder.mkdir()
    tiny_model.write(folder)
    random = numpy.random.default_rng(1)

    def matrix(rows):
        return random.normal(0, WIDTH**-0.5, (rows, WIDTH)).astype(numpy.float32)

    dense = load_file(folder / "model.safetensors")
    weights = {name: value for name, value in dense.items() if ".mlp." not in name}
    for number in range(LAYERS):
        layer = {f"self_attn.{name}_norm": numpy.ones(WIDTH // 2, numpy.float32) for name in "qk"}
        layer["mlp.gate"] = matrix(EXPERTS)
        for expert in range(EXPERTS):
            for name in ("gate", "up", "down"):
                layer[f"mlp.experts.{expert}.{name}_proj"] = matrix(WIDTH)
        weights |= {f"model.layers.{number}.{name}.weight": it for name, it in layer.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def greedy_text(folder, count):
    """What Transformers answers to the question of `servers.greedy`."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Name three planets."}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(prompt, max_new_tokens=count)[0, prompt.shape[1] :])
