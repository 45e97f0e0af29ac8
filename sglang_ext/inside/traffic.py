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

_TOKENS = 3  # one prefill and two decode steps


def warmup(model: str, generates: bool, on_cpu: bool) -> Iterator[Request]:
    shapes = batches(on_cpu)
    if not generates:
        yield from (("/encode", {"input_ids": rows}) for rows in shapes)
        yield "/v1/embeddings", {"model": model, "input": ["Warm up.", "And once more."]}
        return
    for rows in shapes:
        yield "/generate", _generate(rows, temperature=0)
    for sampling in SAMPLINGS:
        yield "/generate", _generate([prompt(5, 1), prompt(7, 2)], _TOKENS, **sampling)
    yield from openai_requests(model)


def canaries(generates: bool, on_cpu: bool) -> list[Request]:
    """Best first: some kinds of speculative decoding give no log-probabilities.

    Token ids reach the scheduler as one message, and so always run as one batch. Texts are sent
    one by one, and the batches that they happen to form change the last bits of the result.
    """
    rows = [prompt(7, 70), prompt(9, 71)]
    if not generates:
        return [("/encode", {"input_ids": rows})]
    tokens = _TOKENS
    if on_cpu:  # every restore waits for it, and there a step is slow while a row is nearly free
        rows, tokens = [*rows, prompt(3, 72)], 2
    plain = {**_generate(rows, tokens, temperature=0), "log_metrics": False}
    return [("/generate", {**plain, "return_logprob": True}), ("/generate", plain)]


def result(answer: bytes) -> str:
    """What the model computed, without request ids and times."""
    return json.dumps(
        [
            row.get("embedding")
            or row["meta_info"].get("output_token_logprobs")
            or row["output_ids"]
            for row in json.loads(answer)
        ]
    )


def _generate(rows: list[list[int]], tokens: int = _TOKENS, **sampling: float) -> dict[str, Any]:
    limits = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": rows, "sampling_params": {**limits, **sampling}}
