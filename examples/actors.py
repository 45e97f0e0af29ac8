"""A pool of Ray actors with an embedding model. The decorator is its only change.

python examples/actors.py
"""

import ray
import torch
from transformers import AutoModel, AutoTokenizer

from ray_ckpt import CheckpointMixin, checkpointable


@ray.remote(max_restarts=-1, max_task_retries=-1)
@checkpointable
class Judge(CheckpointMixin):
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)

    def similarity(self, one: str, other: str) -> float:
        inputs = self.tokenizer([one, other], padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**inputs).last_hidden_state
        summed = (states * inputs["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return torch.cosine_similarity(summed[0], summed[1], dim=0).item()

    def origin(self) -> str:
        return self.checkpoint_info.origin


def main() -> None:
    # On the first run, one of these loads the model and is captured, and the other waits for it.
    judges = [Judge.remote("sentence-transformers/all-MiniLM-L6-v2") for _ in range(2)]
    for judge, text in zip(judges, ["A kitten", "Tax law"], strict=True):
        origin, score = ray.get([judge.origin.remote(), judge.similarity.remote("A cat", text)])
        print(f"{origin} {score:.2f} {text}")


if __name__ == "__main__":
    main()
