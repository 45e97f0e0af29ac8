"""The examples of docs/launch.md."""

import sys
from pathlib import Path

import httpx

from ray_ckpt.workloads.server import warmup
from tests.support.manual import blocks, commands, opening_example
from tests.workloads.command.launches import Launch

MAIN = """
from starlette.responses import PlainTextResponse

async def app(scope, receive, send):
    if scope["type"] == "http":
        await PlainTextResponse("ready")(scope, receive, send)
"""


def test_the_first_launch_captures_and_the_second_restores(port, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("main.py").write_text(MAIN)
    (words,) = commands(opening_example("docs/launch.md").replace("8000", str(port)))
    assert words[:2] == ["ray-ckpt", "launch"]
    for origin in ("captured", "restored"):
        with Launch(*words[2:]) as launch:
            assert launch.origin == origin
            assert httpx.get(f"{launch.url}/health").text == "ready"


def test_the_warm_up_file_has_one_canary():
    Path("warm.jsonl").write_text(*blocks("docs/launch.md", "json"))
    assert [request.canary for request in warmup.read("warm.jsonl")] == [False, "content"]
