"""A server's first wake is checked with its canary, on the simulated driver."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.servers import PROJECT
from tests.support.suspending import tell
from tests.workloads.command.launches import Launch

# Its answers follow its GPU memory, and a file through which a test damages its state.
SERVER = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tests.gpu.programs import Buffers

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(buffers.digest().encode() + Path("state").read_bytes())

buffers = Buffers()
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@pytest.fixture
def launch(simulated, tmp_path):
    (tmp_path / "state").write_text("sound")
    (tmp_path / "warm.jsonl").write_text('{"url": "/canary", "canary": true}')
    port, env = free_port(), {**os.environ, "PYTHONPATH": str(PROJECT)}
    flags = ["--port", port, "--listen=127.0.0.1:0", "--mode=off", "--warmup=warm.jsonl"]
    with Launch(*flags, "--", sys.executable, "-c", SERVER, port, env=env, cwd=tmp_path) as launch:
        yield launch


def test_only_the_first_wake_runs_the_canary(launch):
    answer, canaries = httpx.get(launch.url).text, []
    for verb in ["suspend", "resume"] * 2:
        tell(verb, launch.process.pid)
        canaries.append(launch.log.count("GET /canary"))
    assert canaries[0] + 1 == canaries[1] == canaries[3]
    assert httpx.get(launch.url).text == answer


def test_a_server_that_wakes_with_other_answers_gives_none(launch, tmp_path):
    tell("suspend", launch.process.pid)
    (tmp_path / "state").write_text("damaged")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(httpx.get, f"{launch.url}/waiting", timeout=60)
        tell("resume", launch.process.pid, status=1)
        assert isinstance(waiting.exception(), httpx.TransportError)
    assert launch.process.wait(60) == -signal.SIGKILL
    assert "was ended, because its canary" in launch.log
    assert "GET /waiting" not in launch.log
