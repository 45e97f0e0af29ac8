"""Suspends and resumes a launcher as a user does."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.servers import MODEL, PATIENCE, greedy


def tell(verb, pid, *flags, status=0):
    command = [sys.executable, "-m", "ray_ckpt.cli", verb, str(pid), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def check_suspend_and_resume(server, expected, key="none"):
    """Of SGLang or vLLM. A prefix that was cached before must not be read from the empty cache."""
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
        waiting = pool.submit(greedy, client)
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
