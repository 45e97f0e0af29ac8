"""The gateway as a Serve application, on two Ray nodes on this machine."""

import json
import os
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import httpx
import openai
import pytest
import yaml

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.request import Request
from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.support.gateway import bearer, error_of, on_gpu, small, text_of
from tests.support.ports import free_port
from tests.support.proxy_behaviours import BEHAVIOURS, Proxied, refusal_of
from tests.support.ray_cluster import PROJECT, deploy
from tests.support.ray_nodes import patient_start
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ONE_NODE = {"num_cpus": 0, "resources": {"slot": 1}}


@pytest.fixture
def url(request, tmp_path, monkeypatch):
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    from ray_ckpt.serve.commands.shutdown import disconnect

    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    monkeypatch.setenv("RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S", "0.1")
    with ExitStack() as stack:
        # Not under tmp_path: the path of a Unix socket has at most 107 bytes.
        scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        monkeypatch.setenv("RAY_TMPDIR", stack.enter_context(scratch))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        for name, extra in (("one", {"include_dashboard": False}), ("two", {})):
            cache = str(tmp_path / name)
            with mock.patch.dict(os.environ, RAY_CKPT_CACHE_DIR=cache), patient_start():
                cluster.add_node(
                    num_cpus=0, resources={"slot": 1}, object_store_memory=80 << 20, **extra
                )
        ray.init(address=cluster.address)
        stack.callback(disconnect)
        stack.callback(serve.shutdown)
        port = free_port()
        host = getattr(request, "param", "127.0.0.1")
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
        yield f"http://127.0.0.1:{port}/llm"


def deploy_example(file, env=(), more_deployments=()):
    """Deploys examples/gateway_serve.yaml as `serve run` does, with one replica on each node."""
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    example = yaml.safe_load((PROJECT / "examples/gateway_serve.yaml").read_text())
    (application,) = example["applications"]
    assert config.read(str(PROJECT / application["args"]["file"])).servers
    application["route_prefix"] = "/llm"
    application["args"] |= {"file": str(file), "pool": {"ray_actor_options": ONE_NODE}}
    application["deployments"] += more_deployments
    keys = {"RAY_CKPT_API_KEY": "the-key", "RAY_CKPT_ADMIN_KEY": "the-admin-key"}
    application["runtime_env"] = {"env_vars": {**keys, **dict(env)}}
    _get_global_client().deploy_apps(ServeDeploySchema(**example))

    def is_running():
        status = serve.status().applications.get("models")
        assert not status or status.status != "DEPLOY_FAILED", status
        return status and status.status == "RUNNING"

    eventually(is_running, 300)


def burst(http, model):
    """Sends 100 requests at once. Returns their number for each replica that got any."""

    def ask(_):
        http.post("/v1/completions", json={"model": model, "pause": 2}).raise_for_status()

    def counts():
        rows = http.get("/status").json()["models"]
        return Counter({row["replica"]: row["requests"] for row in rows if row["name"] == model})

    before = counts()
    with ThreadPoolExecutor(100) as threads:
        list(threads.map(ask, range(100)))
    return list((counts() - before).values())


@pytest.mark.long
def test_requests_go_to_the_node_that_has_their_model_awake(url, tmp_path, monkeypatch):
    from ray import serve

    from ray_ckpt.serve.gateway import build

    models = {name: small(name) for name in "abc"}
    models["c"]["env"] = {"ADAPTERS": "found"}
    models["c"]["command"] = ["env", f"SAVE_TO={tmp_path}/saved", *models["c"]["command"]]
    (file := tmp_path / "models.yaml").write_text(yaml.dump({"max_awake": 1, "models": models}))
    monkeypatch.setenv("RAY_CKPT_API_KEY", "the-key")  # the nodes do not have it
    monkeypatch.setenv("RAY_CKPT_ADMIN_KEY", "the-admin-key")
    pool = {"num_replicas": 2, "ray_actor_options": ONE_NODE}
    deploy(serve.RunTarget(build({"file": str(file), "pool": pool}), route_prefix="/llm"))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="the-key", max_retries=0)
    http = httpx.Client(base_url=url, headers={"Authorization": "Bearer the-key"}, timeout=200)

    def status():
        return http.get("/status").json()["models"]

    def answer(name):
        return client.completions.create(model=name, prompt="").choices[0].text

    assert [model.id for model in client.models.list()] == ["a", "b", "c"]
    assert httpx.get(f"{url}/v1/models").status_code == 401
    assert [answer(name) for name in "ab" * 8] == list("ab" * 8)
    assert sum(row["wakes"] for row in status()) == 2
    caches = {http.get(f"/models/{it}/state").json()["env"]["RAY_CKPT_CACHE_DIR"] for it in "ab"}
    assert caches == {str(tmp_path / "one"), str(tmp_path / "two")}

    slowly = {"stream": True, "extra_body": {"pause": 0.01}}
    assert len(list(client.completions.create(model="c", prompt="", max_tokens=9, **slowly))) == 9
    for behaviour in BEHAVIOURS:
        if "upload_streams" not in behaviour.__name__:  # the ingress reads an upload whole
            behaviour(Proxied(f"{url}/models/c", bearer("the-key")))
    assert refusal_of(f"{url}/models/c/control", bearer("the-key")).status_code == 403
    assert client.audio.transcriptions.create(model="c", file=bytes(1 << 20)).text[0] == "c"
    with pytest.raises(openai.NotFoundError):
        answer("d")
    assert sum(row["state"] == "awake" for row in status()) == 2
    assert http.get("/metrics").text.count('state="awake"} 1') == 2

    def as_admin(path, **body):
        return http.post(f"/models/c{path}", json=body, headers=bearer("the-admin-key"))

    adapter = {"lora_name": "loaded", "lora_path": "its path"}
    assert http.post("/models/c/v1/load_lora_adapter", json=adapter).status_code == 403
    as_admin("/v1/load_lora_adapter", **adapter).raise_for_status()
    assert [model.id for model in client.models.list()] == ["a", "b", "c", "found", "loaded"]
    assert http.post("/models/c/crash").status_code == 502
    assert (answer("loaded"), answer("found")) == ("its path", "found from the start")

    # One replica would have the change, and the other would answer without it.
    for refused in (
        refusal_of(f"{url}/models/c/control", bearer("the-admin-key")),
        as_admin("/update_weights_from_disk", model_path="new"),
        as_admin("/v1/unload_lora_adapter", lora_name="found"),
    ):
        assert error_of(refused) == (409, "change_not_supported")

    file.write_text("models:\n  c: {pinn: true}")
    refused = http.post("/admin/reload", headers=bearer("the-admin-key"))
    assert refused.status_code == 400 and "line 2, models.c.pinn" in refused.text
    assert answer("c") == "c"

    # Without `a` and `b`, the other replica has room for a copy of `c`.
    file.write_text(yaml.dump({"models": {"c": {**models["c"], "aliases": ["a"]}}}))
    http.post("/admin/reload", headers=bearer("the-admin-key")).raise_for_status()
    assert [row["name"] for row in status()] == ["c", "c"]
    assert {answer("a") for _ in range(20)} == {"c"}
    assert sorted(row["state"] for row in status()) == ["awake", "stopped"]
    eventually(lambda: max(burst(http, "c")) < 70)
    assert {answer("loaded") for _ in range(3)} == {"its path"}

    admin = bearer("the-admin-key")
    http.post("/admin/unload/c", headers=admin).raise_for_status()
    eventually(lambda: http.get("/models/c/health").json() == {"status": "stopped"})
    http.post("/admin/load/c", headers=admin).raise_for_status()
    assert sorted(row["state"] for row in status()) == ["awake", "stopped"]
    eventually(lambda: http.get("/models/c/health").text == "c itself")
    log = http.get("/admin/logs/c", headers=admin).json()
    assert "is listening" in log["text"] and len(json.loads(log["cursor"])) == 2
    assert client.models.retrieve("c").max_model_len == 99 and http.get("/ui").is_success

    file.write_text(yaml.dump({"models": {"c": {"command": "false", "port": 1}}}))
    assert error_of(http.post("/admin/reload", headers=admin)) == (409, "not_replaced")
    assert answer("c") == "c"

    (tmp_path / "saved").unlink(missing_ok=True)
    serve.delete("default")
    assert "c" in (tmp_path / "saved").read_text().split()


@pytest.mark.long
def test_a_model_wakes_where_it_sleeps_and_spreading_evicts_none_in_use(url, tmp_path, simulated):  # noqa: F811
    models = {name: on_gpu(name, 4) for name in "abc"}
    (file := tmp_path / "models.yaml").write_text(yaml.dump({"max_awake": 1, "models": models}))
    deploy_example(file, env={**simulated.environment, "TEST_CUDA_RUNTIME": simulated.runtime})
    http = httpx.Client(base_url=url, headers=bearer("the-admin-key"), timeout=200)

    def ask(name):
        answer = http.post("/v1/completions", json={"model": name})
        assert answer.is_success, answer.text

    def rows():
        return [row for row in http.get("/status").json()["models"] if row["wakes"]]

    for name in "abc" * 4:
        ask(name)
    assert sorted(row["state"] == "awake" for row in rows()) == [False, True, True]
    assert sum(row["wakes"] for row in rows()) == 1 + 4 + 4  # two take turns on one replica

    before = {row["name"]: row["wakes"] for row in rows()}
    (other,) = (row["name"] for row in rows() if row["state"] == "awake" and row["name"] != "c")
    ask(other)
    assert burst(http, "c") == [100]
    assert {row["name"]: row["wakes"] for row in rows()} == before


@pytest.mark.long
def test_a_reload_reaches_every_replica_and_those_that_replace_them(url, tmp_path):
    import ray
    from ray import serve
    from ray.experimental.internal_kv import _internal_kv_list

    file = tmp_path / "models.yaml"

    def write(default, **more):
        models = {it: small(it, aliases=["default"] if it == default else []) for it in "ab"}
        file.write_text(yaml.dump({"models": {**models, **more}}))

    write("a")
    deploy_example(file, more_deployments=[{"name": "Gateway", "num_replicas": 2}])
    http = httpx.Client(base_url=url, headers=bearer("the-admin-key"), timeout=200)

    def answers(model):
        def ask(_):
            return text_of(http.post("/v1/completions", json={"model": model, "pause": 0.05}))

        with ThreadPoolExecutor(8) as threads:  # at once, so that they reach both gateways
            return set(threads.map(ask, range(24)))

    assert answers("default") == {"a"}
    for default in "bab":
        write(default)
        http.post("/admin/reload").raise_for_status()
        assert answers("default") == {default}
    write("b", new=small("new"))
    http.post("/admin/reload").raise_for_status()
    with ThreadPoolExecutor(8) as threads:
        asked = threads.map(http.get, ["/models/new/state"] * 24)
        assert {it.raise_for_status().json()["name"] for it in asked} == {"new"}

    write("a", large=small("large", gpus=2))
    assert "Deploy the application again" in http.post("/admin/reload").json()["error"]["message"]
    file.unlink()
    assert f"Cannot read {file}" in http.post("/admin/reload").text

    # A request that names one replica and reaches another is refused, and wakes nothing there.
    forward = serve.get_deployment_handle("Pool", "models").forward.options(stream=True)
    request = Request(method="GET", path="/state", query="", headers=[], length=None)
    (refusal,) = forward.remote("another", None, None, request, False)
    assert refusal.code == "wrong_replica"

    def replicas():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {it["name"] for it in actors if it["name"].startswith("SERVE_REPLICA")}

    old = replicas()
    for name in old:
        ray.kill(ray.get_actor(name, namespace="serve"))
    eventually(lambda: len(replicas() - old) == 4)
    eventually(lambda: http.post("/v1/completions", json={"model": "new"}).is_success)
    assert answers("default") == {"b"}

    assert _internal_kv_list("", namespace="ray_ckpt")
    serve.delete("models")
    assert not _internal_kv_list("", namespace="ray_ckpt")


@pytest.mark.long
@pytest.mark.parametrize("url", ["0.0.0.0"], indirect=True)  # the tests' network has only loopback
def test_a_public_proxy_needs_a_key_and_clients_see_no_servers_output(url, tmp_path):
    from ray import serve

    from ray_ckpt.serve.gateway import build

    models = {"a": {"command": ["sh", "-c", "echo $SECRET; exit 1"], "port": 1}}
    models["a"]["env"] = {"SECRET": "hunter2"}
    (file := tmp_path / "models.yaml").write_text(yaml.dump({"models": models}))
    args = {"file": str(file), "pool": {"ray_actor_options": {"num_cpus": 0}}}
    with pytest.raises(RuntimeError, match="Gateway"):
        serve.run(build(args), route_prefix="/llm")
    refusal = serve.status().applications["default"].deployments["Gateway"].message
    assert "allow_unauthenticated: true" in refusal
    serve.delete("default")

    deploy(serve.RunTarget(build({**args, "allow_unauthenticated": True}), route_prefix="/llm"))
    failed = httpx.post(f"{url}/v1/completions", json={"model": "a"}, timeout=200)
    assert failed.status_code == 503 and "log says why" in failed.text
    assert "hunter2" not in failed.text + httpx.get(f"{url}/status", timeout=200).text
    assert httpx.post(f"{url}/admin/restart/a").status_code == 403


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({}, "Give `file`"),
        ({"files": "m"}, "no setting files"),
        ({"file": "m", "spread_above": "0"}, "1 or more"),
        ({"file": "m", "allow_unauthenticated": "no"}, "true or false"),
    ],
)
def test_wrong_arguments_fail_when_the_application_is_built(args, said):
    from ray_ckpt.serve.gateway import build

    with pytest.raises(ConfigError, match=said):
        build(args)
