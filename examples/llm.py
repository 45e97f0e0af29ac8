"""A chat model whose later replicas start from a snapshot. Uses a GPU if the replica has one.

serve run examples.llm:app
curl -N localhost:8000 -d '{"prompt": "What is a snapshot?"}'
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from ray import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from ray_ckpt import CheckpointMixin, checkpointable


@serve.deployment
@checkpointable
class Chat(CheckpointMixin):
    def __init__(self, name: str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)

    def warmup(self) -> None:
        self.generate("Hello", max_tokens=4)

    def canary(self) -> str:
        return self.generate("Count to five.", max_tokens=4)

    def origin(self) -> str:
        return self.checkpoint_info.origin

    def generate(self, prompt: str, max_tokens: int = 64) -> str:
        return "".join(self.stream(prompt, max_tokens))

    def stream(self, prompt: str, max_tokens: int = 64) -> Iterator[str]:
        inputs = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self.model.device)
        words = TextIteratorStreamer(
            self.tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=120
        )
        settings: dict[str, Any] = {"max_new_tokens": max_tokens, "do_sample": False}
        worker = threading.Thread(
            target=self.model.generate, kwargs={**inputs, **settings, "streamer": words}
        )
        worker.start()
        yield from words
        worker.join()

    async def __call__(self, request: Request) -> StreamingResponse:
        body = await request.json()
        words = self.stream(body["prompt"], body.get("max_tokens", 64))
        return StreamingResponse(words, media_type="text/plain")


app = Chat.bind("HuggingFaceTB/SmolLM2-135M-Instruct")
