"""No request waits without bound, and no idle connection keeps a model on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.gateway import error_of, small
from tests.support.proxy_behaviours import ENDLESS, closing_of, open_websocket
from tests.support.waiting import eventually

NEVER_READY = {"command": "sleep 1000", "port": 1, "timeout": 900}


@pytest.fixture(scope="module")
def config():
    models = {"a": small("a", stop_timeout=0.1), "b": small("b"), "hangs": NEVER_READY}
    return {"models": models, "max_awake": 1, "time_slice": 0, "max_wait": 1}


@pytest.fixture(scope="module")
def gateway(running_gateway, config):
    return running_gateway(config)


def endless_stream(gateway):
    return gateway.http.stream("POST", "/v1/completions", json={"model": "a", **ENDLESS})


def test_an_endless_stream_silences_no_model_and_is_not_cut(gateway):
    with endless_stream(gateway) as stream, ThreadPoolExecutor() as threads:
        blocked = gateway.complete("b")
        assert error_of(blocked) == (503, "blocked") and "max_wait" in blocked.text
        assert blocked.headers["Retry-After"] == "1"

        waiting = threads.submit(gateway.complete, "b")
        assert gateway.text("a") == "a"
        assert error_of(waiting.result()) == (503, "blocked")
        assert error_of(gateway.admin.post("/admin/unload/a")) == (409, "in_use")
        assert gateway.text("a") == "a"
        assert next(stream.iter_lines()).startswith("data:")
    assert gateway.text("b") == "b"


def test_a_restart_ends_an_endless_stream(gateway):
    with endless_stream(gateway) as stream:
        assert gateway.cli("restart", "a", "--url", gateway.url).returncode == 0
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()


def test_a_start_whose_client_has_left_gives_way(gateway):
    with gateway.connect(b"GET /models/hangs/state HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        gateway.wait_for_log("Starting sleep")
    assert gateway.text("b") == "b"
    assert "The start of hangs is given up" in gateway.log
    assert gateway.status()["hangs"]["failures"] == 0


def test_idle_connections_are_closed_only_when_they_are_in_the_way(gateway, config):
    gateway.reload({**config, "max_wait": "never", "stall_seconds": 0.5})
    websocket = open_websocket(f"{gateway.url}/v1/realtime?model=a", {})
    with websocket, gateway.http.stream("GET", "/models/a/events") as events:
        lines = events.iter_lines()
        assert [next(lines) for _ in range(40)].count(": still here") == 20  # for a second
        assert gateway.status()["a"]["running"] == 2

        assert gateway.text("b") == "b"
        assert closing_of(websocket)[0] == 1013
        assert '"code":"idle"' in next(line for line in lines if line.startswith("data:"))


def test_a_websocket_in_use_is_not_closed(gateway, config):
    gateway.reload({**config, "max_wait": 3, "stall_seconds": 2})
    websocket = open_websocket(f"{gateway.url}/v1/realtime?model=a", {})
    with websocket, ThreadPoolExecutor() as threads:
        waiting = threads.submit(gateway.complete, "b")

        def echoes():
            websocket.send("still here")
            assert websocket.recv(60) == "still here"
            return waiting.done()

        eventually(echoes)
        assert error_of(waiting.result()) == (503, "blocked")
