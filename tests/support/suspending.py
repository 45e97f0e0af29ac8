"""Suspends and resumes a launcher as a user does."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from ray_ckpt.errors import Busy
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.workloads.server.control import Launcher
from tests.support import tiny_model
from tests.support.servers import MODEL, PATIENCE, greedy
from tests.support.waiting import eventually


def tell(verb, pid, *flags, status=0):
    command = [sys.executable, "-m", "ray_ckpt.cli", verb, str(pid), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def check_suspend_and_resume(server, expected, key="none"):
    """Of SGLang or vLLM."""
    pid, client = server.ready().process.pid, server.client(key)
    assert greedy(client) == expected
    stream = client.completions.create(
        model=MODEL,
        prompt="Count:",
        max_tokens=150,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    next(stream)
    assert "Suspended" in tell("suspend", pid, "--keep-context")
    assert list(stream)[-1].usage.completion_tokens == 150
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(greedy, client, cache_salt="after")
        try:
            assert "Nothing to do" in tell("suspend", pid, "--keep-context")
            _check_monitoring(client)
            assert not waiting.done()
        finally:  # or leaving the pool would wait for that request
            assert "Resumed" in tell("resume", pid)
        assert waiting.result(PATIENCE) == expected
    assert "without a canary" not in server.log


def _check_monitoring(client):
    """A server has /metrics only with some flags, but the request must never be left waiting."""
    assert MODEL in [model.id for model in client.models.list()]
    origin = str(client.base_url).removesuffix("/v1/")
    with httpx.Client(base_url=origin, timeout=60, follow_redirects=True) as monitor:
        assert monitor.get("/health").status_code == 200
        metrics = monitor.get("/metrics")
    assert metrics.status_code == 404 or "# TYPE" in metrics.text


def check_conversations(server, length):
    """The server must report its cached tokens, and have room for four prompts of this length."""
    pid, client = server.ready().process.pid, server.client()

    def turn(first):
        """How many of the prompt's tokens were cached, and the answer."""
        prompt = [first] + [20 + at % 61 for at in range(length)]
        answer = client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=4, temperature=0, logprobs=1
        )
        details = answer.usage.prompt_tokens_details
        return details.cached_tokens if details else 0, answer.choices[0].logprobs.token_logprobs

    def sleep_and_wake(*flags):
        assert "Suspended" in tell("suspend", pid, *flags)
        tell("resume", pid)

    firsts = oldest, _, _, newest = range(90, 94)
    uncached = {first: turn(first) for first in firsts}
    cached = {first: turn(first) for first in firsts}
    assert uncached[oldest][0] == 0 and cached[oldest][0] > length - 128
    for flags in ([], ["--keep-weights"]):
        sleep_and_wake(*flags)
        assert {first: turn(first) for first in firsts} == cached

    token_bytes = 2 * 4 * tiny_model.WIDTH * tiny_model.LAYERS
    sleep_and_wake(f"--conversation-ram={3 * length * token_bytes}")
    assert turn(newest) == cached[newest]
    assert turn(oldest) == uncached[oldest]
    sleep_and_wake("--conversation-ram=0")
    assert turn(newest) == uncached[newest]
    assert "without a canary" not in server.log


def check_pause_between_tokens(server):
    pid, client = server.ready().process.pid, server.client()
    tokens = []

    def generate():
        options = {"ignore_eos": True, "cache_salt": os.urandom(8).hex()}
        tokens.clear()
        for chunk in client.completions.create(
            model=MODEL,
            prompt="Count:",
            max_tokens=400,
            temperature=0,
            logprobs=1,
            stream=True,
            extra_body=options,
        ):
            tokens.extend(chunk.choices[0].logprobs.token_logprobs)
        return tokens.copy()

    expected = generate()
    tokens.clear()
    with ThreadPoolExecutor() as pool, closing(Launcher.find(pid)) as launcher:
        launcher.sleep(SleepPlan(), 1)  # a stream that has ended does not count as running
        launcher.wake()
        running = pool.submit(generate)
        eventually(lambda: tokens)
        try:
            with pytest.raises(Busy, match="more than a sleep keeps"):
                launcher.sleep(SleepPlan(pauses_generation=True, conversation_ram=0), 0)
            for _ in range(2):
                launcher.sleep(SleepPlan(pauses_generation=True), 0)
                time.sleep(0.5)
                count = len(tokens)
                time.sleep(0.5)
                assert len(tokens) == count < len(expected)
                launcher.wake()
                eventually(lambda count=count: len(tokens) > count)
        finally:
            launcher.wake()
        assert running.result(PATIENCE) == expected
