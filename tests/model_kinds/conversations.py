"""What a sleep must keep of a KV cache: earlier turns, and a running generation."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from msgspec.structs import replace

from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU
from tests.model_kinds.case import NAME
from tests.support.waiting import eventually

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
    """A generation that is paused halfway gives the same text."""
    body = _body(prompts(1, 40)[0], _GENERATED_TOKENS) | {"stream": True}
    texts = []

    def generate():
        texts.clear()
        salted = body | {"cache_salt": os.urandom(16).hex()}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=salted, timeout=120) as it:
            for line in it.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    texts.append(json.loads(line[5:])["choices"][0]["text"])
        return "".join(texts)

    expected = generate()
    texts.clear()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(generate)
        eventually(lambda: len(texts) > 10 or running.done())
        launcher.sleep(replace(plan, pauses_generation=True), 60)
        time.sleep(0.5)
        was_paused = not running.done()
        launcher.wake()
        assert running.result() == expected
    assert was_paused, "the generation ended before the sleep"


def check_pauses_among_images(launcher, plan, ask_about_image):
    """Sleeps meet requests at any stage, also while the HTTP server prepares their images."""
    expected = ask_about_image()
    with ThreadPoolExecutor() as threads:
        answers = threads.submit(lambda: [ask_about_image() for _ in range(20)])
        while not answers.done():
            launcher.sleep(replace(plan, pauses_generation=True), 60)
            launcher.wake()
            time.sleep(random.uniform(0.02, 0.2))
        assert set(answers.result()) == {expected}


def _body(prompt, tokens):
    greedy = {"temperature": 0, "ignore_eos": True}
    return {"model": NAME, "prompt": prompt, "max_tokens": tokens, **greedy}


def _complete(server, prompt, tokens, salt):
    body = _body(prompt, tokens) | {"logprobs": 1, "cache_salt": salt}
    answer = server.call("/v1/completions", body)
    (choice,) = answer["choices"]
    return {
        "cached": (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        "text": choice["text"],
        "logprobs": choice["logprobs"]["token_logprobs"],
    }
