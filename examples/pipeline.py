"""Two models, each with a snapshot of its own: one finds a passage, the other answers from it.

serve run examples.pipeline:app
curl localhost:8000 -d '{"question": "How tall is the tower?"}'
"""

import torch
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from transformers import AutoModel, AutoTokenizer

from examples import llm
from ray_ckpt import checkpointable

PASSAGES = [
    "The tower is 330 metres tall.",
    "The bakery opens at seven.",
    "Cats sleep for most of the day.",
]


@serve.deployment
@checkpointable
class Retriever:
    def __init__(self, name: str, passages: list[str], writer: DeploymentHandle) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)
        self.passages = passages
        self.index = self.embed(passages)  # the snapshot contains the index too
        self.writer = writer  # after a restore, the handle routes to the current replicas

    def canary(self) -> torch.Tensor:
        return self.embed(["Is anything amiss?"])

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize(states.sum(dim=1))

    async def __call__(self, request: Request) -> dict[str, str]:
        question = (await request.json())["question"]
        passage = self.passages[int((self.index @ self.embed([question])[0]).argmax())]
        answer = await self.writer.generate.remote(f"{passage}\n{question}", max_tokens=16)
        return {"passage": passage, "answer": answer}


app = Retriever.bind("sentence-transformers/all-MiniLM-L6-v2", PASSAGES, llm.app)
