"""The requests of the built-in warm-up and of the canary."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from ray_ckpt.workloads.server.inside import traffic
from ray_ckpt.workloads.server.inside.traffic import WARMUP_TOKENS, Batch, Request, prompt

_CANARY_TOKENS = 4  # one prefill and three decode steps


def warmup(model: str, generates: bool, on_cpu: bool) -> Iterator[Request]:
    def pooling(batch: Batch) -> Request:
        return "/pooling", {"model": model, "input": batch}

    return traffic.warmup(model, generates, on_cpu, partial(_completion, model), pooling)


def canaries(model: str, generates: bool) -> list[Request]:
    """The possible canary requests, best first.

    The second is for a server without log-probabilities: one with no tokenizer or --max-logprobs 0.

    Each has one prompt. Several reach the engine one by one, and the batches that they happen to
    form change the last bits of the result.
    """
    row = prompt(19, 70)  # more than one block of the KV cache
    if not generates:
        paths = ("/v1/embeddings", "/classify", "/pooling")
        return [(path, {"model": model, "input": row}) for path in paths]
    plain = {"temperature": 0, "return_token_ids": True, "max_tokens": _CANARY_TOKENS}
    return [_completion(model, [row], {**plain, "logprobs": 0}), _completion(model, [row], plain)]


def result(answer: bytes) -> str:
    """What the model computed, without request ids and times."""
    body = json.loads(answer)
    return json.dumps(body.get("choices") or body["data"])


def _completion(model: str, batch: Batch, settings: dict[str, Any]) -> Request:
    body = {"model": model, "prompt": batch, "max_tokens": WARMUP_TOKENS, "ignore_eos": True}
    return "/v1/completions", body | settings
