"""Who may call which route."""

import http.client
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from ray_ckpt.gateway.routes import effect_of
from tests.support.gateway import Gateway, bearer, error_of, small
from tests.support.proxy_behaviours import refusal_of

NEW_WEIGHTS = {"model": "b", "model_path": "new"}
FORBIDDEN = (403, "admin_key_required")


@pytest.mark.parametrize(
    "route",
    [
        "POST /models/b/update_weights_from_disk",
        "POST /models/b/v1/load_lora_adapter",
        "POST /v1/load_lora_adapter?model=b",
        "POST /v1/a_route_of_a_later_version?model=b",
        "GET /models/b/release_memory_occupation",
        "GET /models/b/server_info",
        "DELETE /models/b/api/delete",
        "POST /models/b/props",
        "POST /admin/restart/b",
        "POST /models/b/update%5Fweights_from_disk",
        "POST /models/b//update_weights_from_disk",
        "POST /v1/completions/../../update_weights_from_disk?model=b",
        "POST /models/b/state/../sleep",
        "POST /models/b/state/%2e%2e/sleep",
        "POST /models/b/state/%252e%252e/sleep",
        "POST /models/b/state%2F..%2Fsleep",
        "POST /models/b/state/..;/sleep",
        "POST /models/b/state\\..\\sleep",
        "GET /models/b/v1/models/../../flush_cache",
    ],
)
def test_a_clients_key_reaches_only_inference_routes_and_wakes_nothing_otherwise(gateway, route):
    before = gateway.status()["b"]["requests"]
    # httpx would tidy the path.
    with closing(http.client.HTTPConnection(urlsplit(gateway.url).netloc)) as client:
        client.request(*route.split(), headers=bearer(gateway.key))
        assert client.getresponse().status == 403
    assert gateway.status()["b"]["requests"] == before


@pytest.mark.parametrize(
    ("path", "key", "refusal"),
    [
        ("/v1/realtime?model=b", None, (401, "invalid_api_key")),
        ("/models/b/v1/realtime", "wrong", (401, "invalid_api_key")),
        ("/models/b/control", "the-key", FORBIDDEN),
        ("/models/b/health", "the-key", FORBIDDEN),
        ("/v1/realtime?model=c", "the-key", (404, "model_not_found")),
        ("/v1/realtime", "the-key", (400, "model_required")),
        ("/admin/restart/b", "the-admin-key", (405, "method_not_allowed")),
    ],
)
def test_a_websocket_is_checked_like_a_request_and_wakes_nothing_if_refused(
    gateway, path, key, refusal
):
    before = gateway.status()["b"]["requests"]
    assert error_of(refusal_of(gateway.url + path, bearer(key))) == refusal
    assert gateway.status()["b"]["requests"] == before


@pytest.mark.parametrize(
    ("route", "effect"),
    [
        ("POST /v1/chat/completions/", "inference"),
        ("HEAD /health", "inference"),
        ("GET /v1/models/org%2Fname", "inference"),
        ("POST /v1/responses/resp_1/cancel", "inference"),
        ("POST /voices/anna", "inference"),
        ("PUT /voices/anna", "change"),
        ("POST /voices/anna/train", "change"),
        ("POST /voices/anna%2Ftrain", "change"),
        ("DELETE /files/a/b", "inference"),
        ("POST /files/update_weights", "change"),
        ("POST /flush_cache", "maintenance"),
        ("WEBSOCKET /v1/realtime", "maintenance"),
        ("WEBSOCKET /files/a", "change"),
        ("WEBSOCKET /talk", "inference"),
        ("POST /talk", "change"),
        ("WEBSOCKET /voices/anna", "change"),
        ("WEBSOCKET /health", "change"),
    ],
)
def test_the_file_opens_more_routes(route, effect):
    patterns = ("POST /voices/*", "/files/**", "WEBSOCKET /talk")
    assert effect_of(*route.split(), patterns) == effect


def test_a_public_address_needs_a_key_unless_it_is_meant_to_be_open(folder):
    """The tests' network has only its loopback device."""
    config = {"models": {"b": small("b")}}
    for env, said in (
        ({}, "Set RAY_CKPT_API_KEY, or give --allow-unauthenticated"),
        ({"RAY_CKPT_ADMIN_KEY": "k"}, "Set RAY_CKPT_API_KEY"),
        ({"RAY_CKPT_ADMIN_KEY": "k", "RAY_CKPT_API_KEY": "k"}, "another key"),
    ):
        refused = Gateway(folder, config, env).cli(
            "serve", "models.yaml", "--host=0.0.0.0", "--port=0"
        )
        assert refused.returncode == 2 and said in refused.stderr

    with Gateway(folder, config, flags=["--host=0.0.0.0", "--allow-unauthenticated"]) as gateway:
        assert gateway.names() == ["b"]
        change = gateway.http.post("/models/b/update_weights_from_disk", json=NEW_WEIGHTS)
        assert error_of(change) == FORBIDDEN


def test_without_keys_only_this_machines_programs_administer(folder):
    (folder / "b.broken").touch()
    with Gateway(folder, {"models": {"b": small("b", env={"DATABASE_URL": "hunter2"})}}) as gateway:
        failed = gateway.complete("b")
        assert failed.status_code == 503 and "hunter2" in gateway.log
        assert "hunter2" not in failed.text
        for route in ("/status", "/admin/logs/b"):
            assert "hunter2" in gateway.http.get(route).text
            command = ["sudo", "-n", "-u", "nobody", "curl", "-s", gateway.url + route]
            shown = subprocess.check_output(command, text=True)
            assert "administrator's key" in shown and "hunter2" not in shown

        assert gateway.http.post("/admin/restart/b").is_success
        for relayed in (
            {"Origin": "https://page.example"},
            {"Sec-Fetch-Site": "cross-site"},
            {"X-Forwarded-For": "192.0.2.1"},
            {"Host": "page.example"},
        ):
            assert error_of(gateway.http.post("/admin/restart/b", headers=relayed)) == FORBIDDEN
