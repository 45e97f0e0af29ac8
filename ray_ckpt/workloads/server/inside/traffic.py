"""What the built-in warm-ups of all servers have in common."""

from collections.abc import Callable, Iterator
from typing import Any

Request = tuple[str, dict[str, Any]]  # its path and its body
Batch = list[list[int]]  # the token ids of each prompt

WARMUP_TOKENS = 3  # one prefill and two decode steps

_SAMPLINGS = (
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.7, "min_p": 0.05, "frequency_penalty": 0.1, "presence_penalty": 0.1},
)


def warmup(
    model: str,
    generates: bool,
    on_cpu: bool,
    generate: Callable[[Batch, dict[str, Any]], Request],
    embed: Callable[[Batch], Request],
) -> Iterator[Request]:
    """`generate` and `embed` make the server's own request for a batch of token ids."""
    if not generates:
        yield from map(embed, _batches(on_cpu))
        yield "/v1/embeddings", {"model": model, "input": ["Warm up.", "And once more."]}
        return
    for batch in _batches(on_cpu):
        yield generate(batch, {"temperature": 0})
    for sampling in _SAMPLINGS:
        yield generate([prompt(5, 1), prompt(7, 2)], sampling)
    yield from _openai_requests(model)


def _batches(on_cpu: bool) -> list[Batch]:
    """The sizes for which Triton compiles separate kernels: 1, multiples of 16, powers of two."""
    lengths = (1, 16, 45) if on_cpu else (1, 16, 45, 300, 1024, 3001)
    sizes = (2, 3) if on_cpu else (2, 3, 8, 16, 31, 64)
    shapes = [[prompt(length, 0)] for length in lengths]  # each prompt extends the one before
    return shapes + [[prompt(4 + row % 3, row + 1) for row in range(size)] for size in sizes]


def prompt(length: int, variant: int) -> list[int]:
    """Token ids so low that every vocabulary has them, and above the usual special tokens."""
    return [20 + (variant + 7 * at) % 79 for at in range(length)]


def _openai_requests(model: str) -> list[Request]:
    """Completions and chat, with and without streaming."""
    common = {"model": model, "max_tokens": 3}
    chat = {**common, "messages": [{"role": "user", "content": "Name a colour."}]}
    return [
        ("/v1/completions", {**common, "prompt": "Once upon a time", "logprobs": 2}),
        ("/v1/completions", {**common, "prompt": "The capital of France is", "stream": True}),
        ("/v1/chat/completions", {**chat, "temperature": 0, "logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", {**chat, "stream": True}),
    ]
