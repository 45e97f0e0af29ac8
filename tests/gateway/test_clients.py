"""Under the gateway's names, a model answers as its server would."""

import asyncio
import hashlib
import http.client
import json

import pytest

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.renaming import Renamer
from tests.support.gateway import bearer, error_of
from tests.support.waiting import eventually

ORIGIN = {"Origin": "https://chat.example"}


def test_an_answer_has_the_name_that_was_asked_for(gateway):
    prompt = {"model": "org/a-1B", "text": '"model": "org/a-1B"'}
    for name in ("a", "org/first"):
        answer = gateway.complete(name, prompt=prompt).json()
        assert (answer["model"], answer["prompt"]) == (name, prompt)
        events = gateway.openai.completions.create(
            model=name, prompt=prompt["text"], max_tokens=50, stream=True
        )
        assert [(it.model, it.prompt) for it in events] == [(name, prompt["text"])] * 50


def events_with(name, own):
    """Each is an event of another API. A `model` in generated content must stay as it is."""
    generated = {"arguments": {"model": own}, "text": "\ud83d"}
    return [
        {"model": name, "text": f'"model": "{own}"'},
        {"choices": [generated], "model": name},
        {"type": "tool_use", "input": generated},
        {"type": "message_start", "message": {"content": [generated], "model": name}},
    ]


@pytest.mark.parametrize("kind", [b"text/event-stream", b"application/x-ndjson"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_only_the_answers_own_name_is_replaced_wherever_the_stream_is_cut(kind, size):
    own, asked = "/weights/é", 'new\\1"'
    prefix, count = (b"data: ", 4) if b"event" in kind else (b"", 3)
    stream = b"\n\n".join(prefix + json.dumps(it).encode() for it in events_with(own, own)[:count])
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def main():
        renamer = Renamer(send, frozenset([own]), asked)
        await renamer.send(responses.start(200, [(b"content-type", kind)]))
        for at in range(0, len(stream), size):
            await renamer.send(responses.chunk(stream[at : at + size], at + size < len(stream)))

    asyncio.run(main())
    events = [json.loads(it.removeprefix(prefix)) for it in b"".join(sent).split(b"\n\n")]
    assert events == events_with(asked, own)[:count]


def test_any_route_whose_body_names_a_model_reaches_it(gateway):
    assert gateway.http.post("/tokenize", json={"model": "b"}).json() == {"by": "b"}
    closed = gateway.http.post("/update_weights_from_disk", json={"model": "b", "model_path": "x"})
    assert error_of(closed) == (403, "admin_key_required")


def test_a_stored_response_is_found_by_its_id(gateway):
    made = gateway.http.post("/v1/responses", json={"model": "org/first"}).json()
    assert made["model"] == "org/first"
    assert gateway.http.get(f"/v1/responses/{made['id']}").json() == made


def test_the_list_of_models_has_the_servers_fields_but_not_its_path(gateway):
    gateway.text("a")
    gateway.text("b")
    listing = gateway.http.get("/v1/models")
    assert [card["max_model_len"] for card in listing.json()["data"]] == [99] * 3
    assert "1B" not in listing.text and gateway.states()["a"] == "stopped"


def test_half_of_a_surrogate_pair_is_passed_on(gateway):
    for prompt in (r"cut \ud83d", r"\uDE00 \\ud83d \ud83d\ude00 \/"):
        body = f'{{"prompt": "{prompt}", "model": "a"}}'
        answer = gateway.http.post("/v1/completions", content=body).json()
        assert (answer["model"], answer["prompt"]) == ("a", json.loads(body)["prompt"])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_request_that_offers_http2_keeps_its_body(gateway, is_chunked):
    head = (
        b"POST /models/a/state HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer the-key\r\n"
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    )
    framing = b"Transfer-Encoding: chunked" if is_chunked else b"Content-Length: 4"
    request = (
        head + framing + (b"\r\n\r\n4\r\nbody\r\n0\r\n\r\n" if is_chunked else b"\r\n\r\nbody")
    )
    with gateway.connect() as sock:
        for _ in range(2):
            sock.sendall(request)
            (response := http.client.HTTPResponse(sock)).begin()
            seen = json.load(response)
            assert seen["body"] == hashlib.sha1(b"body").hexdigest()
            assert not seen["headers"].keys() & {"upgrade", "http2-settings"}


def test_one_clients_failure_does_not_reach_the_next(gateway):
    assert gateway.http.post("/models/a/state/fail").status_code == 500
    assert gateway.text("a") == "a"


def test_only_the_origins_in_the_file_may_call_from_a_browser(gateway):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a, x-b"}
    with gateway.client(None) as browser:
        allowed = browser.options("/v1/completions", headers=asking | ORIGIN)
        assert allowed.status_code == 204
        assert allowed.headers["Access-Control-Allow-Headers"] == "x-a, x-b"
        refused = browser.options("/v1/completions", headers=asking | {"Origin": "https://other"})
        assert error_of(refused) == (403, "origin_not_allowed")

        gateway.text("a")
        for key in (gateway.key, "wrong"):  # a page must be able to read an error too
            answer = browser.get("/models/a/health", headers=ORIGIN | bearer(key))
            assert answer.headers.get_list("Access-Control-Allow-Origin") == [ORIGIN["Origin"]]
    other = gateway.http.get("/models/a/health", headers={"Origin": "https://other"})
    assert other.text == "a itself" and "Access-Control-Allow-Origin" not in other.headers


def test_monitoring_wakes_nothing_and_counts_as_no_use(gateway):
    gateway.text("a")
    eventually(lambda: not gateway.status()["a"]["running"])
    before = gateway.status()
    assert gateway.http.get("/models/a/metrics").text == "a itself"
    assert gateway.http.get("/models/b/health").json() == {"status": "stopped"}
    scraped = gateway.http.get("/models/b/metrics").raise_for_status().text
    assert 'ckpt_model_state{model="b",replica="",state="stopped"} 1' in scraped
    assert error_of(gateway.http.get("/models/b/load")) == (503, "not_awake")
    for name, row in gateway.status().items():
        assert (row["wakes"], row["requests"]) == (before[name]["wakes"], before[name]["requests"])
