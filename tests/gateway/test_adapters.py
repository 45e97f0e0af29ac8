"""The model that was asked for answers, or the request fails."""

import json

import pytest
import yaml

from ray_ckpt.gateway.listing import Listing
from ray_ckpt.gateway.request import LoadedAdapters, Target
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.gateway.routes import Routing
from tests.support.gateway import Gateway, bearer, error_of, small
from tests.support.proxy_behaviours import refusal_of
from tests.support.servers import node
from tests.support.waiting import eventually

NOT_FOUND = (404, "model_not_found")
KEY = bearer("its-own-key")  # this gateway has no keys, so it passes that of the server on
PREFIXES = {"v": "/models/v/v1", "s": "/models/s"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """`v` is like vLLM, `s` like SGLang and `o` like Ollama."""
    folder = tmp_path_factory.mktemp("adapters")
    models = {
        "v": small(
            "v",
            env={"ADAPTERS": "v-declared v-found v-alias both"},
            adapters=["v-declared", "v-missing"],
            aliases=["v-alias", "default"],
        ),
        "s": small(
            "s",
            env={"ADAPTERS": "s-declared s-found s-alias both", "LIKE": "sglang"},
            adapters=["s-declared", "s-missing"],
            aliases=["s-alias", "org/s-1B:s-found", "org/s-1B:s-missing"],
        ),
        "o": small(
            "o",
            env={"PULLED": "first:latest second:latest third:8b"},
            aliases=["second", "third:8b", "fourth"],
        ),
    }
    with Gateway(folder, {"models": models}, node(folder)) as running:
        yield running
        assert "Traceback" not in running.log


def load(gateway, model, name, path):
    body = {"lora_name": name, "lora_path": path}
    return gateway.admin.post(f"{PREFIXES[model]}/load_lora_adapter", json=body, headers=KEY)


def unload(gateway, model, name):
    body = {"lora_name": name}
    return gateway.admin.post(f"{PREFIXES[model]}/unload_lora_adapter", json=body, headers=KEY)


def crash(gateway, model):
    gateway.http.post(f"/models/{model}/crash")
    eventually(lambda: gateway.states()[model] == "stopped")


@pytest.mark.parametrize("model", "vs")
def test_adapters_are_declared_or_discovered_and_never_answered_by_the_base_model(gateway, model):
    assert gateway.openai.models.retrieve(f"{model}-declared").parent == model
    for name in (f"{model}-declared", f"{model}-found", f"{model}-alias"):
        assert gateway.text(name) == gateway.text(f"{model}:{name}") == f"{name} from the start"
        assert name in gateway.names()
        raw = gateway.http.post(f"/models/{name}/v1/completions", json={"model": "any"})
        assert error_of(raw) == (400, "model_is_adapter")
    assert gateway.text(model) == model
    assert gateway.complete(f"{model}-missing").status_code == 404
    assert gateway.complete(f"{model}:absent").status_code == 404
    assert gateway.http.get(f"/v1/models/{model}:absent").status_code == 404
    in_query = gateway.http.post(f"/v1/completions?model={model}-found", json={"prompt": "a"})
    assert error_of(in_query) == (400, "model_required")
    websocket = refusal_of(f"{gateway.url}/v1/realtime?model={model}-found", {})
    assert error_of(websocket) == (400, "model_required")


def test_sglangs_own_spelling_is_an_adapter_and_routes_that_ignore_it_are_refused(gateway):
    assert gateway.text("org/s-1B:s-found") == "s-found from the start"
    assert gateway.complete("org/s-1B:s-missing").status_code == 404
    ignored = gateway.http.post("/v1/responses", json={"model": "s-declared"})
    assert error_of(ignored) == (400, "model_not_supported")


def test_an_adapter_name_that_two_models_have_needs_the_models_name(gateway):
    assert gateway.text("v:both") == gateway.text("s:both") == "both from the start"
    assert {"both", "v:both", "s:both"} & {*gateway.names()} == {"v:both", "s:both"}
    assert error_of(gateway.complete("both")) == (400, "model_ambiguous")


@pytest.mark.parametrize("model", "vs")
def test_adapters_that_were_loaded_at_run_time_are_there_again_after_a_restore(gateway, model):
    for name in ("kept", "replaced", "dropped", "deleted"):
        load(gateway, model, f"{model}-{name}", f"{model}-{name}-1").raise_for_status()
    unload(gateway, model, f"{model}-dropped").raise_for_status()
    unload(gateway, model, f"{model}-replaced").raise_for_status()
    load(gateway, model, f"{model}-replaced", "second").raise_for_status()
    assert load(gateway, model, f"{model}-kept", "refused").status_code == 400

    def check():
        assert f"{model}-kept" in gateway.names() and f"{model}-dropped" not in gateway.names()
        assert gateway.text(f"{model}-kept") == f"{model}-kept-1"
        assert gateway.text(f"{model}-replaced") == "second"
        assert error_of(gateway.complete(f"{model}-dropped")) == NOT_FOUND
        assert gateway.text(model) == model

    check()
    crash(gateway, model)
    (broken := gateway.file.with_name(f"{model}-deleted-1.broken")).touch()
    check()
    assert gateway.status()[model]["origin"] == "restored"
    assert error_of(gateway.complete(f"{model}-deleted")) == (503, "adapter_unavailable")
    broken.unlink()
    assert gateway.text(f"{model}-deleted") == f"{model}-deleted-1"


def test_an_adapter_cannot_take_a_name_that_means_the_base_model(gateway):
    assert error_of(load(gateway, "v", "default", "path")) == (409, "name_in_use")
    assert gateway.text("default") == "v"


def test_unloading_an_adapter_that_a_restore_would_bring_back_is_a_change(gateway):
    unload(gateway, "v", "v-alias").raise_for_status()
    assert error_of(gateway.complete("v-alias")) == NOT_FOUND
    crash(gateway, "v")
    assert error_of(gateway.complete("v-alias")) == (503, "changes_lost")
    gateway.admin.post("/admin/restart/v").raise_for_status()
    assert gateway.text("v-alias") == "v-alias from the start"


def test_served_name_chooses_a_model_or_an_adapter_without_a_restart(gateway):
    original = gateway.file.read_text()
    config = yaml.safe_load(original)
    config["models"]["o"]["served_name"] = "first"
    config["models"]["s"]["served_name"] = "s-found"
    gateway.reload(config)
    assert (gateway.text("o"), gateway.text("second")) == ("first:latest", "second:latest")
    assert gateway.text("s") == "s-found from the start"
    gateway.reload(original)
    assert gateway.status()["o"]["wakes"] == 1


def test_a_server_with_several_models_never_answers_with_another(gateway):
    assert gateway.text("second") == "second:latest"
    assert gateway.text("third:8b") == "third:8b"
    in_query = gateway.http.post("/v1/completions?model=second", json={"prompt": "a"})
    assert error_of(in_query) == (400, "model_required")
    for name in ("o", "fourth"):
        refused = gateway.complete(name)
        assert error_of(refused) == NOT_FOUND and "served_name" in refused.text


@pytest.mark.parametrize(
    ("cards", "served_name", "expected"),
    [
        ([{"id": "x", "root": "r"}, {"id": "y", "root": "r"}], None, "x"),
        ([{"id": "lora", "parent": "x"}, {"id": "x"}], None, "x"),
        ([{"id": "org/x:Q4", "owned_by": "llamacpp"}], None, "org/x:Q4"),
        ([{"id": "x"}, {"id": "y"}], None, None),
        ([{"id": "x"}, {"id": "y:latest"}], "y", "y:latest"),
        ([{"id": "x"}], "y", None),
        ([{"id": "x:latest", "owned_by": "library"}], None, None),
        ([{"id": "hf.co/org/x:Q4", "owned_by": "org"}], None, None),
        (None, None, "chat"),
    ],
)
def test_a_name_is_replaced_only_where_there_is_no_doubt(cards, served_name, expected):
    listing = Listing(json.dumps({"data": cards}).encode(), "command")
    target = Target("chat", "chat", None, Routing(served_name=served_name), LoadedAdapters(0, {}))
    if expected:
        assert listing.name_of_model(target) == expected
    else:
        with pytest.raises(ApiError):
            listing.name_of_model(target)
