"""`ray-ckpt suspend` and `resume` of a launcher, with requests under way."""

import http.client
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from ray_ckpt.workloads.command.exchanges import Exchanges
from tests.gpu.conftest import Meter
from tests.gpu.test_commands import IN_PYTHON
from tests.support.cuda import CONTEXT_SIZE
from tests.support.servers import PROJECT
from tests.support.suspending import tell
from tests.support.waiting import eventually
from tests.workloads.command.launches import Launch, uvicorn

GET, HEAD = b"GET / HTTP/1.1\r\n\r\n", b"HEAD / HTTP/1.1\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
UPGRADE = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
H2C = b"POST / HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"


@pytest.mark.parametrize(
    ("turns", "idle"),
    [
        ([], True),
        ([b"GE"], False),
        ([GET, OK + b"a"], False),
        ([GET, OK + b"ab"], True),
        ([GET + GET, OK + b"ab"], False),
        ([GET, CHUNKED], False),
        ([GET, CHUNKED + b"0\r\n\r\n"], True),
        ([HEAD, OK, GET, OK + b"ab"], True),
        ([POST, b"HTTP/1.1 100 Continue\r\n\r\n", b"ab"], False),
        ([POST + b"a", OK + b"ab"], False),
        ([UPGRADE, b"HTTP/1.1 101 Switching Protocols\r\n\r\n"], False),
        ([UPGRADE, OK + b"ab"], True),
        ([H2C + b"Content-Length: 2\r\n\r\nab"], False),
        ([H2C + b"Content-Length: 2\r\n\r\nab", OK + b"ab"] * 2, True),
        ([H2C + b"Content-Length: 2\r\n\r\na", OK + b"ab"], False),
        ([H2C + b"Transfer-Encoding: chunked\r\n\r\n", b"", b"0\r\n\r\n", OK + b"ab"], True),
        ([H2C + b"\r\n", b"HTTP/1.1 101 Switching Protocols\r\n\r\n"], False),
        ([b"CONNECT host:1 HTTP/1.1\r\n\r\n", OK + b"ab"], False),
        ([b"\x16\x03\x01", b"\x16\x03\x03"], False),
        ([b"", OK + b"ab"], False),
    ],
)
def test_a_connection_is_idle_only_between_http_requests(turns, idle):
    seen = Exchanges()
    for at, data in enumerate(turns):
        seen.saw(memoryview(data), from_server=bool(at % 2))
    assert seen.is_idle == idle


def test_requests_in_flight_finish_and_new_ones_wait(port):
    words = ["--port", port, "--listen=127.0.0.1:0", "--mode=off", "--", *uvicorn(port)]
    with (
        Launch(*words, "--timeout-keep-alive=8") as launch,
        closing(http.client.HTTPConnection("127.0.0.1", launch.port, 60)) as kept_alive,
        ThreadPoolExecutor() as pool,
    ):
        pid = launch.process.pid

        def on_old_connection():
            kept_alive.request("GET", "/state")
            return kept_alive.getresponse().read()

        def connections_to_server():
            connections = psutil.Process(pid).net_connections()
            return sum(1 for it in connections if it.raddr and it.raddr.port == port)

        with httpx.stream("GET", f"{launch.url}/stream") as stream:
            assert "1 of its requests" in tell("suspend", pid, "--timeout=0.1", status=1)
            on_old_connection()
            assert connections_to_server() == 2
            both = pool.map(tell, ["suspend"] * 2, [pid] * 2)
            eventually(lambda: connections_to_server() == 1)  # a pause closes the idle one
            httpx.get(f"http://127.0.0.1:{port}/release")
            assert stream.read() == b"first\nlast\n"
            assert sorted(said.split()[0] for said in both) == ["Nothing", "Suspended"]
        waiting = [pool.submit(httpx.get, f"{launch.url}/state", timeout=60)]
        waiting.append(pool.submit(on_old_connection))
        # Wait until the server has closed a quiet connection that is newer than the old one.
        with socket.create_connection(("127.0.0.1", port), 60) as quiet:
            quiet.sendall(b"GET /state HTTP/1.1\r\nHost: test\r\n\r\n")
            while quiet.recv(4096):
                pass
        health = httpx.get(f"{launch.url}/health?probe=1", timeout=60)
        assert (health.status_code, health.json()) == (200, {"status": "suspended"})
        assert httpx.head(f"{launch.url}/metrics", timeout=60).status_code == 503
        assert not any(it.done() for it in waiting)
        assert "Resumed uvicorn" in tell("resume", pid)
        assert waiting[0].result(60).json()["born"].encode() in waiting[1].result(60)

        tell("suspend", pid)
        launch.process.terminate()
        assert launch.process.wait(60) == -signal.SIGTERM


def test_a_command_whose_requests_bypass_the_launcher_goes_on(port):
    with Launch("--port", port, "--mode=off", "--", *uvicorn(port)) as launch:
        assert "another port" in tell("suspend", launch.process.pid, status=1)
        assert httpx.get(f"{launch.url}/state").is_success


@pytest.mark.parametrize("flags", [[], ["--keep-context"]])
def test_the_gpu_is_given_back_and_a_resume_without_room_loses_nothing(simulated, port, flags):
    meter = Meter()
    env = {**os.environ, "PYTHONPATH": str(PROJECT)}
    words = ["--port", port, "--listen=127.0.0.1:0", "--mode=off", "--", sys.executable]
    with Launch(*words, "-c", IN_PYTHON, port, env=env) as launch, ThreadPoolExecutor() as pool:
        digest, pid = launch.line(), launch.process.pid
        tell("suspend", pid, *flags)
        if flags:
            # The second context is the ready loader's, which makes it in the background.
            # The smallest buffer is the driver's own, and so part of the first.
            eventually(lambda: meter.used == 2 * CONTEXT_SIZE + (2 << 20))
        else:
            assert meter.used == 0
        waiting = pool.submit(launch.line)
        with simulated.occupied(meter.free - (4 << 20)):
            assert "Free some GPU memory" in tell("resume", pid, status=1)
        tell("resume", pid)
        assert waiting.result(60) == digest
        assert re.search(r"(?s)went to sleep in .* s \[.*gpu=.* woke in ", launch.log)
