"""What the HTTP proxy must do wherever it runs. Each check needs small_server.py behind it."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.waiting import eventually

ENDLESS = {"stream": True, "max_tokens": 100_000, "pause": 0.02}
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


class Proxied:
    """A small server as a client reaches it. `url` is the root of the server's own routes."""

    def __init__(self, url, headers=None, large_size=24 << 20):
        self.url = url
        self.headers = headers or {}
        self.large_size = large_size

    def request(self, method, path, headers=None, **more):
        headers = {**self.headers, **(headers or {})}
        return httpx.request(method, self.url + path, headers=headers, timeout=60, **more)

    def stream(self, path, **body):
        return httpx.stream("POST", self.url + path, json=body, headers=self.headers, timeout=60)

    def websocket(self, path="/v1/realtime", **more):
        return open_websocket(self.url + path, self.headers, **more)

    def state(self):
        return self.request("GET", "/state").json()


def open_websocket(url, headers, **more):
    url = "ws" + url.removeprefix("http")
    return connect(url, additional_headers=headers, open_timeout=60, max_size=None, **more)


def refusal_of(url, headers):
    """The HTTP response with which a WebSocket's handshake is refused."""
    return httpx.get(url, headers={**HANDSHAKE, **headers}, timeout=60)


def closing_of(websocket):
    with pytest.raises(ConnectionClosed) as closed:
        websocket.recv(60)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def a_response_streams_and_a_client_that_leaves_cancels_it(server):
    before = server.state()
    model = f"org/{before['name']}-1B"
    with server.stream("/v1/completions", model=model, **ENDLESS) as response:
        assert next(response.iter_lines()).startswith("data: ")
    eventually(lambda: server.state()["cancelled"] == before["cancelled"] + 1)


def an_upload_streams_and_a_client_that_leaves_cancels_it(server):
    before = server.state()

    def parts():
        yield b"first"
        eventually(lambda: server.state()["begun"] > before["begun"])
        raise InterruptedError

    with pytest.raises((InterruptedError, httpx.TransportError)):
        server.request("POST", "/state/mirror", content=parts())
    eventually(lambda: server.state()["cancelled"] == before["cancelled"] + 1)


def large_bodies_arrive_whole(server):
    data = os.urandom(server.large_size)
    assert server.request("POST", "/state/mirror", content=data).content == data
    in_chunks = server.request("PUT", "/state", content=iter([data[:9], data[9:]]))
    assert in_chunks.json()["body"] == hashlib.sha1(data).hexdigest()


def only_the_headers_of_one_connection_are_dropped(server):
    dropped = {"Connection": "X-Hop", "X-Hop": "1", "TE": "trailers", "Proxy-Authorization": "x"}
    headers = {**dropped, "X-Kept": "naïve".encode()}
    response = server.request("GET", "/state/a%2Fb%20c?x=1&x=%20", headers=headers)
    seen = response.json()
    assert seen["target"] == "/state/a%2Fb%20c?x=1&x=%20"
    assert seen["headers"]["x-kept"] == "naïve"
    assert seen["headers"].pop("connection") == "close"  # the proxy's own
    assert not seen["headers"].keys() & {name.lower() for name in dropped}
    assert response.headers.get_list("Set-Cookie") == ["a=1", "b=2"]
    assert "X-Hop" not in response.headers and len(response.headers.get_list("Date")) == 1
    assert "cookie" not in server.state()["headers"]


def websockets_pass_messages_and_close_codes_both_ways(server):
    data = os.urandom(2 << 20)
    with server.websocket(subprotocols=["other", "chat"]) as websocket:
        assert websocket.subprotocol == "chat"
        messages = ["naïve", b"", data, *map(str, range(20))]
        for message in [*messages, "close"]:
            websocket.send(message)
        assert [websocket.recv(60) for _ in messages] == messages
        assert closing_of(websocket) == (4321, "enough")

    with server.websocket() as websocket:
        websocket.send("last words")
        websocket.close(4000, "done")
    eventually(lambda: server.state()["websocket"] == ["last words", 4000, "done"])


def the_servers_own_refusals_and_redirects_are_passed_on(server):
    for status in (418, 307):
        path = f"/state/refuse?status={status}"
        refused_websocket = refusal_of(server.url + path, server.headers)
        for response in (server.request("GET", path), refused_websocket):
            assert (response.status_code, response.text) == (status, "refused")


def a_broken_connection_to_the_server_is_an_error(server):
    def before_the_response():
        response = server.request("POST", "/state/break", json={})
        assert (response.status_code, response.json()["error"]["code"]) == (502, "engine_died")
        assert "hunter2" not in response.text

    def in_a_stream():
        lines = []
        with (
            server.stream("/state/break", stream=True) as response,
            pytest.raises(httpx.RemoteProtocolError),
        ):
            lines.extend(filter(None, response.iter_lines()))
        assert json.loads(lines[-1].removeprefix("data: "))["error"]["code"] == "engine_died"

    def in_a_websocket():
        with server.websocket() as websocket:
            websocket.send("break")
            code, reason = closing_of(websocket)
        assert code == 1011 and "broke" in reason

    # They run at once, since the gateway waits a while to learn whether the server has died.
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda case: case(), (before_the_response, in_a_stream, in_a_websocket)))


BEHAVIOURS = [
    a_response_streams_and_a_client_that_leaves_cancels_it,
    an_upload_streams_and_a_client_that_leaves_cancels_it,
    large_bodies_arrive_whole,
    only_the_headers_of_one_connection_are_dropped,
    websockets_pass_messages_and_close_codes_both_ways,
    the_servers_own_refusals_and_redirects_are_passed_on,
    a_broken_connection_to_the_server_is_an_error,
]
