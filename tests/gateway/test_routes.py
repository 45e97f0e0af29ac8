import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import bearer, text_of
from tests.support.proxy_behaviours import (
    BEHAVIOURS,
    ENDLESS,
    HANDSHAKE,
    Proxied,
    closing_of,
    open_websocket,
)
from tests.support.ray_cluster import PROJECT
from tests.support.waiting import eventually

UPGRADE = "".join(f"{name}: {value}\r\n" for name, value in HANDSHAKE.items()).encode()


def connect(gateway, head):
    return gateway.connect(head + b"Host: x\r\nAuthorization: Bearer the-key\r\n\r\n")


def test_listing_wakes_no_model(gateway):
    before = gateway.status()
    assert [model.id for model in gateway.openai.models.list()] == ["a", "b", "org/first"]
    assert gateway.openai.models.retrieve("org/first").id == "org/first"
    assert [row["wakes"] for row in gateway.status().values()] == [
        row["wakes"] for row in before.values()
    ]


def test_models_take_turns_from_their_snapshots(gateway):
    born = {name: gateway.state(name)["born"] for name in "ab"}
    for asked, name in (("a", "a"), ("b", "b"), ("org/first", "a")):
        answer = gateway.openai.completions.create(model=asked, prompt="naïve \\ \0")
        assert (answer.choices[0].text, answer.id, answer.prompt) == (
            name,
            born[name],
            "naïve \\ \0",
        )
    assert gateway.states() == {"a": "awake", "b": "stopped"}


def test_a_form_names_its_model_anywhere(gateway):
    sound = os.urandom(3 << 20)
    expected = f"a a {hashlib.sha1(sound).hexdigest()}"
    assert (
        gateway.openai.audio.transcriptions.create(model="a", prompt="a", file=sound).text
        == expected
    )
    parts = [("prompt", (None, "a")), ("file", ("model", sound)), ("model", (None, "a"))]
    assert gateway.http.post("/v1/audio/transcriptions", files=parts).json()["text"] == expected
    encoded = gateway.http.post("/v1/audio/transcriptions", data={"model": "a", "prompt": "x y"})
    assert encoded.json()["text"] == "a x y "
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    assert gateway.http.post(
        "/v1/completions", content='{"model": "a"}', headers=as_curl_sends
    ).is_success


def test_an_upload_reaches_the_server_before_it_has_ended(gateway):
    begun = gateway.state("a")["begun"]

    def parts():
        yield b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\na\r\n--x\r\n'
        yield b'Content-Disposition: form-data; name="file"; filename="f"\r\n\r\none'
        eventually(lambda: gateway.state("a")["begun"] > begun)
        yield b"two\r\n--x--\r\n"

    kind = {"Content-Type": "multipart/form-data; boundary=x"}
    answer = gateway.http.post("/v1/audio/transcriptions", content=parts(), headers=kind)
    assert answer.json()["text"].endswith(hashlib.sha1(b"onetwo").hexdigest())


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_the_proxy(gateway, behaviour):
    behaviour(Proxied(f"{gateway.url}/models/org/first", bearer(gateway.key), large_size=3 << 20))


def test_a_server_sees_its_own_variables_and_no_key(gateway):
    seen = gateway.state("org/first")
    assert seen["key"] is None
    assert seen["env"]["OWN"] == "1.10" and not {"the-key", "the-admin-key"} & {
        *seen["env"].values()
    }
    assert gateway.admin.get("/models/a/absent").text == "404: Not Found"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "/v1/completions", b'{"model": "c"}', 404, "model_not_found"),
        ("GET", "/v1/models/c", b"", 404, "model_not_found"),
        ("GET", "/models/c/health", b"", 404, "model_not_found"),
        ("GET", "/v1/responses/1", b"", 404, "not_found"),
        ("POST", "/tokenize", b"{}", 400, "model_required"),
        ("POST", "/v1/completions", b'{"prompt": "a"}', 400, "model_required"),
        ("POST", "/v1/completions", b'{"model": 1}', 400, "invalid_json"),
        ("POST", "/v1/completions", b'{"model": "\xff"}', 400, "invalid_json"),
        ("POST", "/v1/completions", b'{"a": ' + b"[" * 100_000, 400, "invalid_json"),
        ("POST", "/v1/completions", b" " * (5 << 20), 413, "request_too_large"),
        ("POST", "/v1/completions", [b" " * (1 << 20)] * 5, 413, "request_too_large"),
        ("DELETE", "/v1/models/a", b"", 405, "method_not_allowed"),
        ("GET", "/", b"", 404, "unknown_url"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_errors_have_the_shape_of_openais(gateway, method, path, body, status, code):
    answer = gateway.http.request(method, path, content=iter(body) if type(body) is list else body)
    error = answer.json()["error"]
    assert (answer.status_code, error["code"]) == (status, code)
    assert error.keys() == {"message", "type", "param", "code"}


def test_the_key_guards_every_route_but_health(gateway):
    gateway.state("a")
    with httpx.Client(base_url=gateway.url) as stranger:
        assert stranger.get("/health").is_success
        for path in ("/v1/models", "/v1/x?model=a", "/models/a/state", "/status", "/metrics", "/x"):
            for key in ({}, {"Authorization": "Bearer the-ke"}, {"Authorization": "the-key"}):
                assert stranger.get(path, headers=key).status_code == 401
        assert stranger.get("/v1/models", headers={"x-api-key": "the-key"}).is_success
    with pytest.raises(openai.AuthenticationError):
        gateway.openai.with_options(api_key="wrong").models.list()
    # The servers listen neither in this network nor under any file name.
    here = os.stat("/proc/self/ns/net").st_ino
    for process in gateway.family():
        listening = [it for it in process.net_connections("tcp") if it.status == "LISTEN"]
        assert not listening or os.stat(f"/proc/{process.pid}/ns/net").st_ino != here


def test_a_swap_cuts_no_stream_or_websocket_and_the_waiting_are_served_together(gateway):
    wakes = gateway.status()["b"]["wakes"]
    websocket = open_websocket(f"{gateway.url}/v1/realtime?model=a", bearer(gateway.key))
    with ThreadPoolExecutor(6) as threads, websocket:
        stream = gateway.openai.completions.create(
            model="a", prompt="", max_tokens=60, stream=True, extra_body={"pause": 0.02}
        )
        next(stream)
        answers = threads.map(gateway.complete, "b" * 6)
        assert len(list(stream)) == 59

        # The time slice is over, and only the WebSocket still uses the model.
        def counts():
            status = gateway.status()
            return status["a"]["state"], status["a"]["running"], status["b"]["queued"]

        eventually(lambda: counts() == ("awake", 1, 6))
        websocket.send("still here")
        assert websocket.recv(60) == "still here"

        websocket.send(bytes(5 << 20))
        code, reason = closing_of(websocket)
        assert code == 1009 and "max_request_size" in reason
    assert list(map(text_of, answers)) == ["b"] * 6
    assert gateway.status()["b"]["wakes"] == wakes + 1


def test_a_busy_model_yields_after_its_time_slice(gateway):
    served, done = [], False

    def keep_busy():
        while not done:
            served.append(gateway.complete("a", pause=0.05).json()["choices"][0]["text"])

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_busy) for _ in range(3)]
        try:
            eventually(lambda: served)
            assert gateway.complete("b").is_success
        finally:
            done = True
    assert [it.result() for it in clients] and set(served) == {"a"}


def test_a_full_queue_is_refused_and_clients_that_leave_cancel_their_work(gateway):
    cancelled, wakes = gateway.state("a")["cancelled"], gateway.status()["b"]["wakes"]
    with gateway.http.stream("POST", "/v1/completions", json={"model": "a", **ENDLESS}):
        head = b"GET /models/b/state HTTP/1.1\r\n"
        waiting = [connect(gateway, it) for it in (head, head + UPGRADE) * 4]
        eventually(lambda: gateway.status()["b"]["queued"] == 8)
        refused = gateway.complete("b")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        for sock in waiting:
            sock.close()
        eventually(lambda: gateway.status()["b"]["queued"] == 0)
    begun = gateway.state("a")["begun"]
    body = b'{"model": "a", "pause": 1000}'
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n" % len(body)
    with connect(gateway, head) as unanswered:
        unanswered.sendall(body)
        eventually(lambda: gateway.state("a")["begun"] > begun)
    eventually(lambda: gateway.state("a")["cancelled"] == cancelled + 2)
    assert gateway.status()["b"]["wakes"] == wakes


def test_a_crash_fails_its_own_requests_with_the_reason(gateway):
    born = gateway.state("a")["born"]
    stream = gateway.openai.completions.create(
        model="a", prompt="", max_tokens=100_000, stream=True, extra_body={"pause": 0.02}
    )
    crashed = gateway.http.post("/models/a/crash")
    assert crashed.status_code == 502 and "exited with status 7" in crashed.text
    with pytest.raises(openai.APIError, match="exited with status 7"):
        list(stream)
    assert gateway.state("a")["born"] == born


def test_a_slow_reader_of_a_crashed_server_holds_up_no_one_and_gets_its_error(gateway):
    flood = {"model": "a", "prompt": "x" * 100_000, "stream": True, "max_tokens": 100_000}
    with gateway.http.stream("POST", "/v1/completions", json=flood, timeout=30) as unread:
        time.sleep(0.5)  # until every buffer on the way is full
        gateway.http.post("/models/a/crash")
        assert gateway.complete("b").is_success
        with pytest.raises(httpx.RemoteProtocolError):
            unread.read()


def test_status_and_metrics_say_the_same(gateway):
    gateway.state("a")
    eventually(lambda: gateway.status()["a"]["running"] == 0)
    status = gateway.status()["a"]
    assert status["host_bytes"] > 10 << 20 and status["last_wake_seconds"] > 0
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = [it for family in families for it in family.samples if it.labels["model"] == "a"]
    values = {(it.name, it.labels.get("state")): it.value for it in samples}
    assert values["ckpt_model_state", "awake"] == 1
    assert values["ckpt_model_wakes_total", None] == status["wakes"]
    assert values["ckpt_model_last_wake_seconds", None] == status["last_wake_seconds"]
    dashboard = (PROJECT / "examples/grafana_dashboard.json").read_text()
    assert all(name in dashboard for name, _ in values)

    table = gateway.cli("status", f"{gateway.url}/v1").stdout.splitlines()
    assert [line.split()[:2] for line in table] == [
        ["MODEL", "STATE"],
        ["a", "awake"],
        ["b", "stopped"],
    ]
    assert (
        json.loads(gateway.cli("status", gateway.url, "--json").stdout)[0]["wakes"]
        == status["wakes"]
    )
