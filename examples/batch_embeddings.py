"""A Ray Data job that embeds texts. The decorator is its only change.

python examples/batch_embeddings.py
"""

import numpy
import ray
import torch
from transformers import AutoModel, AutoTokenizer

from ray_ckpt import checkpointable

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@checkpointable
class Embed:
    def __init__(self, name: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(device)

    def __call__(self, batch: dict[str, numpy.ndarray]) -> dict[str, numpy.ndarray]:
        texts = list(batch["text"])
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        inputs = inputs.to(self.model.device)
        with torch.inference_mode():
            states = self.model(**inputs).last_hidden_state
        summed = (states * inputs["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return {**batch, "embedding": torch.nn.functional.normalize(summed).cpu().numpy()}


def main() -> None:
    texts = ray.data.from_items([{"text": f"Ticket number {n}"} for n in range(256)])
    embedded = texts.map_batches(
        Embed,
        fn_constructor_args=[MODEL],
        batch_size=64,
        compute=ray.data.ActorPoolStrategy(size=2),  # with GPUs, add num_gpus=1
    )
    rows = embedded.take_all()
    print(f"{len(rows)} embeddings of {len(rows[0]['embedding'])} numbers")


if __name__ == "__main__":
    main()
