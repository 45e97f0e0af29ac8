"""The classes that serve_gpu and spot deploy. Each replica imports this, so it imports little."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ray_ckpt import CheckpointMixin

SHAPES = {
    "8b": {  # 16.06 GB in bfloat16
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
    },
}
TOKENS = 16


class Empty:
    def __call__(self) -> dict[str, Any]:
        return {}


class Llama(CheckpointMixin):
    """A transformers model, whose forward pass is a CUDA graph if there is a GPU."""

    def __init__(self, folder: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.drawn = os.urandom(8).hex()  # a fresh start cannot pass for a restore
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self.model.to(device).requires_grad_(False)
        self.tokens = torch.arange(TOKENS, device=device)[None]
        # Given a whole mask and the positions, transformers reads nothing back from the GPU.
        mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=device).tril()[None, None]
        self.inputs = {"attention_mask": mask, "position_ids": self.tokens.clone()}
        self.graph, self.logits = None, self.forward()
        if device == "cuda":
            torch.cuda.synchronize()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward()

    def forward(self) -> Any:
        return self.model(self.tokens, **self.inputs, use_cache=False).logits[0, -1].float()

    def infer(self, first: int) -> tuple[str, float]:
        self.tokens[0, 0] = first
        if self.graph:
            self.graph.replay()
        logits = (self.logits if self.graph else self.forward()).cpu()
        return hashlib.sha256(logits.numpy().tobytes()).hexdigest(), float(logits.std())

    def canary(self) -> object:
        return self.infer(1)

    def __call__(self) -> dict[str, Any]:
        from ray import serve

        (logits, spread), info = self.infer(7), self.checkpoint_info
        return {
            "logits": logits,
            "spread": spread,
            "drawn": self.drawn,
            "replica": serve.get_replica_context().replica_id.unique_id,
            "origin": info.origin,
            "reason": info.reason,
            "timings": info.timings,
        }


class Encoder:
    """A sentence encoder that reports its node, and how it started."""

    def __init__(self, folder: str) -> None:
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
        self.canary()

    def canary(self) -> list[float]:
        states = self.model(**self.tokenizer("A spot node", return_tensors="pt")).last_hidden_state
        return [round(value, 4) for value in states[0, 0, :4].tolist()]

    def __call__(self) -> dict[str, Any]:
        import ray

        info = getattr(self, "checkpoint_info", None)
        return {
            "vector": self.canary(),
            "node": ray.get_runtime_context().get_node_id(),
            "start": f"{info.origin} ({info.tier})" if info else "undecorated",
        }


def write_weights(shape: str, folder: Path) -> None:
    """Random weights at the scale of a trained model's, a file for every 2 GB or so."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SHAPES[shape], tie_word_embeddings=False, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in LlamaForCausalLM(config).state_dict().items()}
    like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
    names, index = list(shapes), {}
    for at in range(0, len(names), 40):
        file, tensors = f"model-{at:05}.safetensors", {}
        for name in names[at : at + 40]:
            scale = 1 if name.endswith("norm.weight") else 0
            tensors[name], index[name] = (
                (scale + 0.02 * torch.randn(shapes[name], **like)).cpu(),
                file,
            )
        save_file(tensors, folder / file, metadata={"format": "pt"})
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
