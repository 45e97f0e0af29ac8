import asyncio
import json
import threading
from unittest import mock

import pytest

from ray_ckpt.errors import ConfigError
from ray_ckpt.workloads.server import plan
from sglang_ext.inside import frontend, traffic
from sglang_ext.plan import WARMUP_PATHS
from tests.sglang.servers import WARMUP

TEXT = WARMUP.read_text()
VALUES = [json.loads(line) for line in TEXT.splitlines()]


def read(tmp_path, data):
    (path := tmp_path / "warm.jsonl").write_bytes(data)
    return plan.read_warmup(str(path), WARMUP_PATHS)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        json.dumps(VALUES, indent=2).encode(),
        "\n".join(json.dumps(value, indent=2) for value in VALUES).encode(),
    ],
)
def test_requests_find_their_endpoints_however_the_file_was_saved(tmp_path, data):
    assert [(request.url, request.body) for request in read(tmp_path, data)] == [
        ("/v1/chat/completions", VALUES[0]),
        ("/v1/completions", VALUES[1]),
        ("/v1/tokenize", VALUES[2]["body"]),
    ]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"\n", "contains no request"),
        (b'{"text": "a"}\n\n{"text": "b",}', "line 3: not JSON"),
        (b'{\n"text": "a"}\n"hello"', "line 3: a request is a JSON object"),
        (b'{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        (b'{"question": "a"}', "line 1: cannot tell which endpoint"),
        (b'{"url": "http://elsewhere/v1", "body": {}}', "must be a path"),
        ('{"text": "Café"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, said):
    with pytest.raises(ConfigError, match=said):
        read(tmp_path, data)


@pytest.mark.parametrize("line", [{"text": "a"}, {"url": "/generate", "body": {"text": "a"}}])
def test_both_forms_keep_the_canary_and_the_headers_but_no_api_key(tmp_path, line):
    more = {"canary": "text", "headers": {"X-Tenant": "a", "authorization": "Bearer secret"}}
    (request,) = read(tmp_path, json.dumps(line | more).encode())
    assert (request.url, request.body) == ("/generate", {"text": "a"})
    assert (request.canary, request.headers) == ("text", {"X-Tenant": "a"})


def test_an_unknown_field_is_skipped_with_a_warning(tmp_path, caplog):
    (request,) = read(tmp_path, b'{"custom_id": 7, "note": "x", "url": "/a", "body": {}}')
    assert (request.url, request.body) == ("/a", {})
    assert "line 1: skipping the unknown field 'note'" in caplog.text


@pytest.mark.parametrize("on_cpu", [False, True])
def test_the_canary_decodes_a_batch_and_compares_six_tokens(on_cpu):
    _, body = traffic.canaries(generates=True, on_cpu=on_cpu, one_prompt=False)[0]
    rows, steps = len(body["input_ids"]), body["sampling_params"]["max_new_tokens"]
    assert min(rows, steps) >= 2
    assert rows * steps >= 6
    assert body["return_logprob"]


def test_the_start_waits_until_a_server_that_skips_its_warm_up_listens(monkeypatch):
    is_listening = []

    async def startup(server):
        frontend._note_warm(lambda: None)
        await asyncio.sleep(0.2)
        is_listening.append(True)

    monkeypatch.setattr(frontend, "_warm", threading.Event())
    monkeypatch.setattr(frontend, "_listening", threading.Event())
    monkeypatch.setattr(frontend, "_http", mock.Mock(**{"start.return_value": None}))
    monkeypatch.setattr(frontend, "_keys_can_change", lambda: bool(is_listening))
    threading.Thread(target=asyncio.run, args=[frontend._note_server(startup, None)]).start()
    assert frontend.start([], 1) is None
