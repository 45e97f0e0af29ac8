"""The requests of the built-in warm-up and of the canary."""

import json
from collections.abc import Iterator
from typing import Any

from ray_ckpt.workloads.server.inside.traffic import (
    SAMPLINGS,
    Request,
    batches,
    openai_requests,
    prompt,
)

_CANARY_TOKENS = 4  # one prefill and three decode steps


def warmup(model: str, generates: bool, on_cpu: bool) -> Iterator[Request]:
    if not generates:
        yield from (("/pooling", {"model": model, "input": rows}) for rows in batches(on_cpu))
        yield "/v1/embeddings", {"model": model, "input": ["Warm up.", "And once more."]}
        return
    for rows in batches(on_cpu):
        yield _completion(model, rows, 3, temperature=0)
    for sampling in SAMPLINGS:
        yield _completion(model, [prompt(5, 1), prompt(7, 2)], 3, **sampling)
    yield from openai_requests(model)


def canaries(model: str, generates: bool) -> list[Request]:
    """Best first: without a tokenizer, or with --max-logprobs 0, there are no log-probabilities.

    Each has one prompt. Several reach the engine one by one, and the batches that they happen to
    form change the last bits of the result.
    """
    row = prompt(19, 70)  # more than one block of the KV cache
    if not generates:
        paths = ("/v1/embeddings", "/classify", "/pooling")
        return [(path, {"model": model, "input": row}) for path in paths]
    plain = {"temperature": 0, "return_token_ids": True}
    return [
        _completion(model, [row], _CANARY_TOKENS, **plain, logprobs=0),
        _completion(model, [row], _CANARY_TOKENS, **plain),
    ]


def result(answer: bytes) -> str:
    """What the model computed, without request ids and times."""
    body = json.loads(answer)
    return json.dumps(body.get("choices") or body["data"])


def _completion(model: str, rows: list[list[int]], tokens: int, **more: Any) -> Request:
    body = {"model": model, "prompt": rows, "max_tokens": tokens, "ignore_eos": True}
    return "/v1/completions", body | more
