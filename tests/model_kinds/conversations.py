"""What a sleep must keep of a KV cache: earlier turns, and a running generation."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU
from tests.model_kinds.case import NAME

# On a GPU, vLLM's blocks of linear attention have over a thousand tokens.
_TURN_TOKENS = 1500 if ON_GPU else 300
_GENERATED_TOKENS = 1500 if ON_GPU else 100


def check_next_turn(server, launcher, plan):
    """The second turn finds as many cached tokens as without a sleep, and gets the same answer."""
    (first,), (second,) = prompts(1, _TURN_TOKENS, random.Random(3)), prompts(1, 20)
    answers = []
    for sleeps in (False, True):
        salt = os.urandom(16).hex()
        _complete(server, first, 1, salt)
        if sleeps:
            launcher.sleep(plan, 60)
            launcher.wake()
        answers.append(_complete(server, first + second, 4, salt))
    assert answers[0]["cached"], "the server has cached nothing"
    assert answers[1] == answers[0], answers


def check_pause(server, launcher, plan):
    """A generation that is paused halfway gives the same text. Returns whether it was paused."""

    def generate():
        return _complete(server, prompts(1, 40)[0], _GENERATED_TOKENS, os.urandom(16).hex())

    began = time.perf_counter()
    expected = generate()
    seconds = time.perf_counter() - began
    with ThreadPoolExecutor() as threads:
        running = threads.submit(generate)
        time.sleep(seconds / 4)
        launcher.sleep(replace(plan, pauses_generation=True), 60)
        time.sleep(0.5)
        was_paused = not running.done()
        launcher.wake()
        assert running.result()["text"] == expected["text"]
    return was_paused


def _complete(server, prompt, tokens, salt):
    body = {"model": NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    answer = server.call(
        "/v1/completions", body | {"ignore_eos": True, "logprobs": 1, "cache_salt": salt}
    )
    (choice,) = answer["choices"]
    return {
        "cached": (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        "text": choice["text"],
        "logprobs": choice["logprobs"]["token_logprobs"],
    }
