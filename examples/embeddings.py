"""An embedding service with batching and FastAPI. The decorator is its only change.

serve run examples.embeddings:app
curl localhost:8000/embed -H 'content-type: application/json' -d '{"text": "Hello"}'
"""

import torch
from fastapi import FastAPI
from pydantic import BaseModel
from ray import serve
from transformers import AutoModel, AutoTokenizer

from ray_ckpt import checkpointable

api = FastAPI(title="Embeddings")


class Query(BaseModel):
    text: str


@serve.deployment(max_ongoing_requests=64)
@checkpointable
@serve.ingress(api)
class Embedder:
    def __init__(self, name: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(device)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.005)
    async def embed_batch(self, texts: list[str]) -> list[list[float]]:
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**inputs.to(self.model.device)).last_hidden_state
        summed = (states * inputs["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(summed).tolist()

    @api.post("/embed")
    async def embed(self, query: Query) -> list[float]:
        return await self.embed_batch(query.text)


app = Embedder.bind("sentence-transformers/all-MiniLM-L6-v2")
