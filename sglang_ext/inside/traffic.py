"""The requests of the built-in warm-up and of the canary."""

import json
from collections.abc import Iterator
from typing import Any

from ray_ckpt.workloads.server.inside import traffic
from ray_ckpt.workloads.server.inside.traffic import WARMUP_TOKENS, Batch, Request, prompt


def warmup(model: str, generates: bool, on_cpu: bool) -> Iterator[Request]:
    return traffic.warmup(model, generates, on_cpu, _generate, _encode)


def canaries(generates: bool, on_cpu: bool, one_prompt: bool) -> list[Request]:
    """The possible canary requests, best first.

    The second is for kinds of speculative decoding that give no log-probabilities.

    Token ids reach the scheduler as one message, and so always run as one batch. Texts are sent
    one by one, and the batches that they happen to form change the last bits of the result. With
    data parallelism, token ids are sent one by one too, and so there must be only `one_prompt`.
    """
    batch = [prompt(7, 70), prompt(9, 71)]
    tokens = 3
    # Every restore waits for the canary, and on a CPU a step costs more than a prompt.
    if on_cpu and generates:
        batch.append(prompt(3, 72))
        tokens = 2
    if one_prompt:
        del batch[1:]
    if not generates:
        return [_encode(batch)]
    path, body = _generate(batch, {"temperature": 0, "max_new_tokens": tokens})
    body["log_metrics"] = False
    return [(path, {**body, "return_logprob": True}), (path, body)]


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


def _generate(batch: Batch, sampling: dict[str, Any]) -> Request:
    limits = {"max_new_tokens": WARMUP_TOKENS, "ignore_eos": True}
    return "/generate", {"input_ids": batch, "sampling_params": limits | sampling}


def _encode(batch: Batch) -> Request:
    return "/encode", {"input_ids": batch}
