"""llama_model.py SHAPE TOKENIZER OUT [LAYERS [SEED]]: write a Llama shape with random weights.

A server's dummy weights are so small that every token is equally likely, which proves little about
a restore. These have the scale of a model at initialisation. The FP8 shape is too large to keep
beside its snapshot, so only its configuration is written, for --load-format dummy.
"""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HEAD, KV_HEADS, VOCABULARY = 128, 8, 128256
SHAPES = {  # hidden size, intermediate size, layers
    "tiny": (1024, 512, 2),
    "8b": (4096, 14336, 32),
    "70b-fp8": (8192, 28672, 80),
}


def configuration(shape: str, layers: int) -> dict[str, Any]:
    hidden, intermediate, default_layers = SHAPES[shape]
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers or default_layers,
        "num_attention_heads": hidden // HEAD,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if shape.endswith("fp8"):
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    return config


def files(config: dict[str, Any]) -> list[dict[str, tuple[int, ...]]]:
    """For each file, its tensors' names and shapes."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (KV_HEADS * HEAD, hidden),
        "self_attn.v_proj": (KV_HEADS * HEAD, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return [
        {"model.embed_tokens.weight": (VOCABULARY, hidden)},
        {"lm_head.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)},
        *(
            {f"model.layers.{at}.{name}.weight": size for name, size in layer.items()}
            for at in range(config["num_hidden_layers"])
        ),
    ]


def write(path: Path, seed: int, sizes: dict[str, tuple[int, ...]]) -> None:
    import torch
    from safetensors.torch import save_file

    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, size in sizes.items():
        tensor = torch.empty(size, dtype=torch.bfloat16, device=device)
        tensors[name] = tensor.normal_(float(len(size) == 1), 0.02, generator=generator).cpu()
    save_file(tensors, str(path), metadata={"format": "pt"})
    path.chmod(0o644)  # safetensors leaves it private, and a benchmark may serve it as `nobody`


def main() -> None:
    shape, tokenizer, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    config = configuration(shape, int(sys.argv[4]) if sys.argv[4:] else 0)
    seed = 1000 * int(sys.argv[5]) if sys.argv[5:] else 0
    out.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer", "tokenizer_config", "special_tokens_map", "generation_config"):
        shutil.copyfile(tokenizer / f"{name}.json", out / f"{name}.json")
    if "quantization_config" not in config:
        import safetensors.torch  # noqa: F401  (once, not from eight threads)

        with ThreadPoolExecutor(8) as pool:
            jobs = [
                pool.submit(write, out / f"model-{at:05}.safetensors", seed + at, sizes)
                for at, sizes in enumerate(files(config))
            ]
        for job in jobs:
            job.result()
    (out / "config.json").write_text(json.dumps(config, indent=2))  # last: the model is complete


if __name__ == "__main__":
    main()
