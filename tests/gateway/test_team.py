"""Named API keys, the access log and TLS."""

import json
import shutil
import ssl
import subprocess
import textwrap

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import CLI, Gateway, bearer, error_of, key_entry, small, text_of
from tests.support.ports import free_port
from tests.support.proxy_behaviours import ENDLESS, closing_of, open_websocket, refusal_of
from tests.support.waiting import eventually

SECRET = "a prompt that must not be logged"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    keys = {
        "operations": key_entry("admin", admin=True),
        "search": key_entry("only-a", models="a", max_requests=1),
        "support": key_entry("all"),
    }
    models = {"a": small("a"), "b": small("b", aliases="other", env={"ADAPTERS": "sql"})}
    return {
        "models": models,
        "keys": keys,
        "access_log": str(tmp_path_factory.mktemp("log") / "it"),
    }


@pytest.fixture(scope="module")
def gateway(running_gateway, config):
    return running_gateway(config)


def call(gateway, key, method, path, **more):
    return gateway.http.request(method, path, headers=bearer(key), **more)


def complete(gateway, key, model, **more):
    return call(gateway, key, "POST", "/v1/completions", json={"model": model, **more})


def records(config):
    with open(config["access_log"]) as file:
        return [json.loads(line) for line in file]


def test_the_log_and_the_metrics_count_each_request_and_keep_no_prompt(gateway, config):
    assert text_of(complete(gateway, "all", "other", prompt=SECRET)) == "b"
    stream = {"stream": True, "max_tokens": 3, "stream_options": {}, "prompt": '"eval_count": 5,'}
    complete(gateway, "all", "b", **stream).raise_for_status()
    complete(gateway, "only-a", "b", prompt=SECRET)
    call(gateway, SECRET, "POST", f"/v1/completions?prompt={SECRET}")
    complete(gateway, "all", f"b:{SECRET}")

    eventually(lambda: len(records(config)) == 5)
    fields = ("key", "model", "status", "error", "input_tokens", "output_tokens")
    assert [tuple(record[it] for it in fields) for record in records(config)] == [
        ("support", "b", 200, None, 7, 3),
        ("support", "b", 200, None, 7, 3),
        ("search", "b", 403, "model_not_allowed", None, None),
        (None, None, 401, "invalid_api_key", None, None),
        ("support", "b", 404, "model_not_found", None, None),
    ]
    first, second = records(config)[:2]
    assert first["seconds"] >= first["wait_seconds"] >= first["wake_seconds"] > 0
    assert second["wait_seconds"] == second["wake_seconds"] == 0

    def counts(key):
        families = text_string_to_metric_families(call(gateway, key, "GET", "/metrics").text)
        samples = [it for family in families for it in family.samples if "key" in it.labels]
        return {(it.name, *it.labels.values()): it.value for it in samples}

    assert counts("admin")["ckpt_gateway_requests_total", "support", "b", "200"] == 2
    assert counts("admin")["ckpt_gateway_tokens_total", "support", "input", "b"] == 14
    assert counts("admin")["ckpt_gateway_wait_seconds_sum", "support", "b"] == first["wait_seconds"]
    assert {labels[1] for labels in counts("only-a")} == {"search"}
    assert "prompt" not in json.dumps([records(config), list(counts("admin"))])


def test_a_key_reaches_only_its_models(gateway):
    assert text_of(complete(gateway, "only-a", "a")) == "a"
    made = call(gateway, "all", "POST", "/v1/responses", json={"model": "a"}).json()["id"]
    for name in ("b", "other", "sql", "b:sql"):
        assert error_of(complete(gateway, "only-a", name)) == (403, "model_not_allowed")
    for route, status in {
        "GET /models/b/state": 403,
        "GET /models/other/health": 403,
        "GET /v1/models/b": 404,
        f"GET /v1/responses/{made}": 404,
        f"GET /models/a/v1/responses/{made}": 404,
        f"GET /models/a/v1/responses/{made.replace('_', '%5F')}": 404,
        "POST /admin/load/a": 403,
        "POST /admin/unload/a": 403,
        "GET /admin/logs/a": 403,
    }.items():
        assert call(gateway, "only-a", *route.split()).status_code == status, route
    refused = refusal_of(f"{gateway.url}/v1/realtime?model=b", bearer("only-a"))
    assert error_of(refused) == (403, "model_not_allowed")

    assert call(gateway, "all", "GET", f"/v1/responses/{made}").is_success
    assert [it["id"] for it in call(gateway, "only-a", "GET", "/v1/models").json()["data"]] == ["a"]
    status = call(gateway, "only-a", "GET", "/status?timeline=60").json()
    assert (
        [row["name"] for row in status["models"]] == list(status["nodes"][0]["timeline"]) == ["a"]
    )
    assert 'ckpt_model_state{model="b"' not in call(gateway, "only-a", "GET", "/metrics").text


def test_a_browser_sends_its_key_as_a_subprotocol(gateway):
    offered = ["chat", "openai-insecure-api-key.all"]
    with open_websocket(f"{gateway.url}/v1/realtime?model=a", {}, subprotocols=offered) as opened:
        assert opened.subprotocol == "chat"


def test_a_key_has_a_limit_on_its_open_requests(gateway):
    endless = {"json": {"model": "a", **ENDLESS}, "headers": bearer("only-a")}
    with gateway.http.stream("POST", "/v1/completions", **endless):
        assert error_of(complete(gateway, "only-a", "a")) == (429, "too_many_requests")
        assert complete(gateway, "all", "a").is_success
    eventually(lambda: complete(gateway, "only-a", "a").is_success)


def test_keys_change_without_a_restart(gateway, config):
    made = subprocess.run([*CLI, "api-key", "new", "--model=a"], capture_output=True, text=True)
    key = made.stdout.strip()
    entry = yaml.safe_load(textwrap.dedent(made.stderr))
    assert key not in made.stderr and complete(gateway, key, "a").status_code == 401
    wakes = call(gateway, "admin", "GET", "/status").json()["models"][0]["wakes"]

    with open_websocket(f"{gateway.url}/v1/realtime?model=a", bearer("all")) as websocket:
        gateway.reload({**config, "keys": {"operations": config["keys"]["operations"], **entry}})
        assert closing_of(websocket)[0] == 1008
    assert complete(gateway, "all", "a").status_code == 401
    assert text_of(complete(gateway, key, "a")) == "a"
    assert call(gateway, "admin", "GET", "/status").json()["models"][0]["wakes"] == wakes

    # A file that has lost its `keys` does not open the gateway.
    gateway.reload({"models": config["models"]})
    assert complete(gateway, None, "a").status_code == 401
    unwritable = gateway.reload({**config, "access_log": "/absent/log"})
    assert "Not reloaded" in unwritable and "cannot be written" in unwritable


def test_the_first_keys_leave_no_server_open_and_lose_no_changes(folder):
    config = {"models": {"a": small("a"), "open": small("open", free_port(), mode="off")}}
    guarded = {**config, "keys": {"operations": key_entry("admin", admin=True)}}
    with Gateway(folder, config) as gateway:
        foreign = refusal_of(f"{gateway.url}/v1/realtime?model=a", {"Origin": "https://other"})
        assert error_of(foreign) == (403, "origin_not_allowed")
        assert gateway.text("open") == "open"
        gateway.http.post("/models/a/update_weights_from_disk", json={"model_path": "new"})
        eventually(lambda: gateway.status()["a"]["changed"])
        assert "would lose the changes" in gateway.reload(guarded)
        assert gateway.text("a") == "new"

        gateway.http.post("/admin/restart/a")
        eventually(lambda: not gateway.status()["a"]["changed"])
        assert "Reloaded" in gateway.reload(guarded)
        assert "open to those who lack" in complete(gateway, "admin", "open").text
        assert text_of(complete(gateway, "admin", "a")) == "a" and len(gateway.servers()) == 1


def write_certificate(folder):
    folder.mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", "key.pem", "-out", "cert.pem", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *files], cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.mark.long
def test_tls_with_a_certificate_that_is_renewed(folder, tmp_path):
    trust, renewed = write_certificate(tmp_path / "tls"), write_certificate(tmp_path / "renewed")
    certificate, key = tmp_path / "tls/cert.pem", tmp_path / "tls/key.pem"
    config = {"models": {"a": small("a")}}
    env = {"SSL_CERT_FILE": str(certificate)}
    gateway = Gateway(
        folder, config, env, ["--tls-cert", certificate, "--tls-key", key], verify=trust
    )
    keyless = gateway.cli("serve", gateway.file, "--port=0", "--tls-cert", certificate)
    assert keyless.returncode == 2 and "private key" in keyless.stderr

    with gateway:
        assert gateway.url.startswith("https://") and gateway.text("a") == "a"
        assert "awake" in gateway.cli("status", gateway.url).stdout

        shutil.copy(tmp_path / "renewed/cert.pem", certificate)
        gateway.reload(config)
        assert "The previous certificate stays in use" in gateway.log
        assert httpx.get(f"{gateway.url}/health", verify=trust).is_success

        shutil.copy(tmp_path / "renewed/key.pem", key)
        gateway.reload(config)
        assert httpx.get(f"{gateway.url}/health", verify=renewed).is_success
