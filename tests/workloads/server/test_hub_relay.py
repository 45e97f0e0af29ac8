"""A server without a network or a token gets from the hub what a plain one does."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.hub import Hub
from tests.support.ports import free_port
from tests.support.servers import texts_in
from tests.workloads.server import relayed

NAME = "team/model"
FILES = {
    "config.json": b"{}",
    "model.safetensors": os.urandom(200_000),
    "2_Dense/pytorch_model.bin": os.urandom(3 << 20),
    "original/params.json": b"[]",
}


@pytest.fixture
def hub(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_bytes(content)
    with closing(Hub(NAME, tmp_path / "repo")) as hub:
        yield hub


@pytest.fixture
def ask(hub, tmp_path_factory, tmp_path):
    """Evaluates an expression in the server. Returns its value as text, and the failed requests."""

    def run(expression, **env):
        env = {**os.environ, **hub.environment(tmp_path / "hf"), "HF_TOKEN": hub.token, **env}
        command = [sys.executable, relayed.__file__, expression]
        folder = tmp_path_factory.mktemp("run")
        seen = json.loads(subprocess.check_output(command, env=env, cwd=folder, timeout=200))
        return seen["result"], seen["failures"]

    return run


def test_every_file_of_a_gated_repository_arrives_in_the_folder_that_was_asked_for(
    hub, ask, tmp_path
):
    hub.in_xet.add("model.safetensors")
    folder, failures = ask(f"snapshot_download({NAME!r}, cache_dir={str(tmp_path / 'dir')!r})")

    assert Path(folder) == tmp_path / "dir/models--team--model/snapshots" / hub.commit
    assert {name: Path(folder, name).read_bytes() for name in FILES} == FILES
    assert sorted(hub.downloads) == sorted(FILES)
    assert any(path.startswith("/xet/block/") for path in hub.requests)
    assert failures == {}
    assert texts_in(tmp_path / "dir", [hub.token]) == set()


def test_an_absent_file_is_an_answer_and_a_broken_hub_is_a_failure(hub, ask):
    hub.is_failing = lambda path: path.endswith("/config.json")
    exists = f"file_exists({NAME!r}, %r)"
    assert ask(f"{exists % 'absent.bin'}, {exists % 'config.json'}") == (
        "HfHubHTTPError",
        {f"HEAD /{NAME}/resolve/main/config.json": "status 500"},
    )


def test_a_connection_error_keeps_its_type(ask):
    result, failures = ask(f"model_info({NAME!r})", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert (result, failures) == ("ConnectError", {f"GET /api/models/{NAME}": "ConnectError"})


def test_the_owner_uses_its_proxy_and_its_token_file_and_gives_the_token_to_the_hub_alone(
    hub, ask, tmp_path
):
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(302 if self.path == f"{hub.url}/file" else 200)
            self.send_header("Location", elsewhere)
            self.end_headers()

    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(hub.token)
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_port}"
        elsewhere = f"{address}/content"
        fetch = f"get_session().get('{hub.url}/file').status_code"
        result, _ = ask(fetch, HF_TOKEN="", http_proxy=address, no_proxy="", NO_PROXY="")
        proxy.shutdown()

    assert result == "200"
    assert seen[-2:] == [(f"{hub.url}/file", f"Bearer {hub.token}"), (elsewhere, None)]
