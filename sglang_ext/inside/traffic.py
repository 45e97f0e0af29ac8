"""The requests of the built-in warm-up and of the canary."""

import json
from collections.abc import Iterator
from typing import Any

Request = tuple[str, dict[str, Any]]

_TOKENS = 3  # one prefill and two decode steps


def warmup(model: str, generates: bool, on_cpu: bool) -> Iterator[Request]:
    """Triton compiles a kernel anew for sizes of 1, multiples of 16 and each power of two."""
    lengths = (1, 16, 45) if on_cpu else (1, 16, 45, 300, 1024, 3001)
    batches = (2, 3) if on_cpu else (2, 3, 8, 16, 31, 64)
    shapes = [[_prompt(length, 0)] for length in lengths]  # each extends the one before
    shapes += [[_prompt(4 + row % 3, row + 1) for row in range(size)] for size in batches]
    if not generates:
        yield from (("/encode", {"input_ids": rows}) for rows in shapes)
        yield "/v1/embeddings", {"model": model, "input": ["Warm up.", "And once more."]}
        return
    for rows in shapes:
        yield "/generate", _generate(rows, temperature=0)
    for sampling in (
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
        {"temperature": 0.7, "min_p": 0.05, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    ):
        yield "/generate", _generate([_prompt(5, 1), _prompt(7, 2)], _TOKENS, **sampling)
    common = {"model": model, "max_tokens": 3}
    chat = {**common, "messages": [{"role": "user", "content": "Name a colour."}]}
    yield "/v1/completions", {**common, "prompt": "Once upon a time", "logprobs": 2}
    yield "/v1/completions", {**common, "prompt": "The capital of France is", "stream": True}
    yield "/v1/chat/completions", {**chat, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    yield "/v1/chat/completions", {**chat, "stream": True}


def canaries(generates: bool, on_cpu: bool) -> list[Request]:
    """Best first: some kinds of speculative decoding give no log-probabilities.

    Token ids reach the scheduler as one message, and so always run as one batch. Texts are sent
    one by one, and the batches that they happen to form change the last bits of the result.
    """
    rows = [_prompt(7, 70), _prompt(9, 71)]
    if not generates:
        return [("/encode", {"input_ids": rows})]
    tokens = _TOKENS
    if on_cpu:  # every restore waits for it, and there a step is slow while a row is nearly free
        rows, tokens = [*rows, _prompt(3, 72)], 2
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


def _prompt(length: int, variant: int) -> list[int]:
    """Ids so low that every vocabulary has them, and above the usual special tokens."""
    return [20 + (variant + 7 * at) % 79 for at in range(length)]


def _generate(rows: list[list[int]], tokens: int = _TOKENS, **sampling: float) -> dict[str, Any]:
    limits = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": rows, "sampling_params": {**limits, **sampling}}
