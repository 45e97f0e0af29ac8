"""vLLM's engine in a deployment of your own, whose later replicas start from a snapshot.

serve run examples.vllm_llm:app
curl -N localhost:8000 -d '{"prompt": "The capital of France is"}'
"""

import secrets
import uuid
from collections.abc import AsyncIterator
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse

from ray_ckpt import CheckpointMixin, checkpointable


@serve.deployment(ray_actor_options={"num_gpus": 1}, max_ongoing_requests=256)
# vLLM's processes talk through ports, so each copy needs a network of its own.
@checkpointable(network="private")
class Completions(CheckpointMixin):
    async def __init__(self, model: str, **options: Any) -> None:
        # Imported here, so that a restored replica never waits for it.
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        if hasattr(AsyncEngineArgs, "enable_extensible_kv_cache"):
            # With this on, the snapshot would contain the empty KV cache too.
            options["enable_extensible_kv_cache"] = False
        # vLLM's default seed is a constant, so every copy would sample alike. A seed that comes
        # from the operating system's randomness is renewed in each copy.
        options.setdefault("seed", secrets.randbits(31))
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, **options))

    async def canary(self) -> str:
        await self.llm.reset_prefix_cache()  # so that no part of the answer comes from a cache
        return await self.generate("Count to five:", temperature=0, max_tokens=4)

    def origin(self) -> str:
        return self.checkpoint_info.origin

    async def generate(self, prompt: str, **sampling: Any) -> str:
        return "".join([text async for text in self.stream(prompt, **sampling)])

    async def stream(self, prompt: str, **sampling: Any) -> AsyncIterator[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(output_kind=RequestOutputKind.DELTA, **sampling)
        async for output in self.llm.generate(prompt, params, uuid.uuid4().hex):
            yield output.outputs[0].text

    async def __call__(self, request: Request) -> StreamingResponse:
        body = await request.json()
        texts = self.stream(body["prompt"], max_tokens=body.get("max_tokens", 64))
        return StreamingResponse(texts, media_type="text/plain")


app = Completions.bind("HuggingFaceTB/SmolLM2-135M-Instruct")
