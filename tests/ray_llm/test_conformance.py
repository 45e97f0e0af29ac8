"""Ray's own classes and ours get the same requests, with real vLLM and real SGLang."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
import yaml
from safetensors.numpy import save

from tests.ray_llm import configs, requests
from tests.support import tiny_model
from tests.support.manual import opening_example
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.s3_server import READER
from tests.support.servers import PROJECT, node

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(2400)]
RAYS_ADAPTER_CACHE = Path("/tmp/ray/llm/lora/cache")


class Node:
    """One server's environment, with a store and a working folder."""

    def __init__(self, kind, model, folder, **env):
        self.kind = kind
        self.model = model
        self.folder = folder
        self.env = node(folder, PYTHONPATH=str(PROJECT), **env)

    def run(self, program, *words, status=0, **env):
        command = [PROJECT / ".tools" / self.kind / "bin" / program, *words]
        log = self.folder.with_suffix(".log")
        with log.open("ab") as errors:
            options = {"env": self.env | env, "cwd": self.folder, "stderr": errors}
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **options)
            errors.write(done.stdout.encode())
        assert done.returncode == status, log.read_text()[-8000:]
        return done.stdout

    def under_serve(self, what, **env):
        words = ["-P", "-m", "tests.ray_llm.under_serve", what, self.kind, self.model]
        self.run("python", *words, **env)
        return json.loads(self.folder.with_suffix(f".{what}.json").read_text())

    def command(self, verb, document, *flags, status=0):
        (path := self.folder.with_suffix(".yaml")).write_text(yaml.dump(document, sort_keys=False))
        return json.loads(self.run("ray-ckpt", verb, path, "--json", *flags, status=status))


@pytest.fixture(scope="module")
def adapter(s3_server):  # noqa: F811
    """The variables that lead to a LoRA adapter of the tiny model, in a bucket."""
    name = os.urandom(8).hex()
    random = numpy.random.default_rng(0)
    shapes = {"A": (8, tiny_model.WIDTH), "B": (tiny_model.WIDTH, 8)}
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {
        f"{layer}.lora_{part}.weight": random.normal(size=shape).astype("float32")
        for part, shape in shapes.items()
    }
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    folder = f"tests/adapters/{name}"
    s3_server.fs.pipe_file(f"{folder}/adapter_config.json", json.dumps(config).encode())
    s3_server.fs.pipe_file(f"{folder}/adapter_model.safetensors", save(weights))
    yield {
        "ADAPTER": name,
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "AWS_ACCESS_KEY_ID": READER["key"],
        "AWS_SECRET_ACCESS_KEY": READER["secret"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    shutil.rmtree(RAYS_ADAPTER_CACHE / name, ignore_errors=True)


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def here(request, tiny_model, tmp_path_factory):
    env = request.getfixturevalue("adapter") if request.param == "vllm" else {}
    (folder := tmp_path_factory.mktemp(request.param) / "node").mkdir()
    return Node(request.param, tiny_model, folder, **env)


@pytest.fixture(scope="module")
def built(here):
    """The launcher captures the chat model, and `ray-ckpt build` the embedding model."""
    flags = shlex.split(configs.LAUNCHER_FLAGS[here.kind])
    here.run(f"{here.kind}-fast-launch", here.model, *flags, "--snapshot-mode=create")
    document, chat = configs.example(here.kind, here.model, **configs.FOR_CHAT[here.kind])
    _, embed = configs.example(here.kind, here.model, **configs.FOR_EMBEDDINGS[here.kind])
    embed["model_loading_config"]["model_id"] = "embed"
    _, other = configs.example(here.kind, here.model, port=1)
    other["model_loading_config"]["model_id"] = "other"
    for config in (chat, embed, other):
        config["experimental_configs"] = {"ray_ckpt": {"mode": "require"}}
        config["placement_group_config"] = configs.WITHOUT_GPU[here.kind]
    document["applications"][0]["args"]["llm_configs"] += [embed, other]
    explained = here.command("explain", document, status=3)
    return {"explain": explained, "build": here.command("build", document, status=1)}


@pytest.fixture(scope="module")
def ours(here, built):
    return here.under_serve("ours")


@pytest.fixture(scope="module")
def rays(here, ours):
    """It runs second, so that our replica is the first to download the adapter."""
    return here.under_serve("rays", **configs.SHARED_CORES[here.kind])


def leaves(value, path=""):
    """The values in a JSON document by their paths. Batching changes a float's last digits."""
    if not (isinstance(value, dict | list) and value):
        return {path: value if isinstance(value, float) else json.dumps(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: it for key, item in items for at, it in leaves(item, f"{path}/{key}").items()}


def test_explain_and_build_find_the_launchers_snapshot_and_capture_the_other(built):
    assert [row["restores"] for row in built["explain"]] == [True, False, False], built
    assert [row["outcome"] for row in built["build"]] == ["present", "built", "failed"], built
    assert all("engine_kwargs has port" in rows[-1]["reason"] for rows in built.values())


def test_it_scales_from_zero_to_two_restored_replicas_and_back(built, ours):
    chat, embed, _ = (row["key"] for row in built["build"])
    assert ours["at first"] == ours["at last"] == {}
    assert [(row["origin"], row["key"]) for row in ours["replicas"]] == [("restored", chat)] * 2
    assert [(row["origin"], row["key"]) for row in ours["embedding replicas"]] == [
        ("restored", embed)
    ]
    assert all(answer == ours["answers"]["a completion"] for answer in ours["under load"])


def test_the_answers_and_errors_are_those_of_rays_class(here, ours, rays):
    for name, answer in rays["answers"].items():
        assert leaves(ours["answers"][name]) == pytest.approx(leaves(answer), abs=1e-5), name
    served, refused = requests.only_for_vllm("") if here.kind == "vllm" else ({}, {})
    statuses = {name: answer[0] for name, answer in ours["answers"].items()}
    assert [name for name in requests.SERVED | served if statuses[name] != 200] == []
    assert [name for name in requests.REFUSED | refused if statuses[name] < 400] == []
    if here.kind == "vllm":
        adapted, plain = (ours["answers"][name][1] for name in ("an adapter", "a completion"))
        assert adapted["choices"][0]["text"] != plain["choices"][0]["text"]


def test_the_engine_can_be_paused_through_a_handle(ours, rays):
    assert ours["paused"] == rays["paused"] == [True, False, False]


def test_the_flags_have_the_defaults_of_the_python_api_and_a_changed_value_is_noticed(here):
    seen = json.loads(here.run("python", "-m", "tests.ray_llm.parsers", here.kind).splitlines()[-1])
    misread = {"vllm": "block_size", "sglang": "watchdog_timeout"}[here.kind]
    assert seen == {"defaults": {}, "misread": [misread]}


def test_the_python_example_is_restored_and_serves_a_ray_data_job(here, ours):
    assert (
        (PROJECT / "examples/ray_llm.py").read_text().endswith(opening_example("docs/ray-llm.md"))
    )
    if here.kind != "vllm":
        pytest.skip("the example is for vLLM")
    seen = here.under_serve("example")
    assert seen["answer"] == ours["answers"]["chat"]
    assert [row["origin"] for row in seen["status"]] == ["restored"]
    text = ours["answers"]["a completion"][1]["choices"][0]["text"]
    assert [row["text"] for row in seen["rows"]] == [text] * 3


def test_a_request_that_its_client_abandons_is_aborted(ours):
    assert 0 < ours["generated"] < requests.ABANDONED_TOKENS


def test_the_engines_metrics_have_rays_names_and_labels(here, ours, rays):
    for name in ("prompt_tokens_total", "e2e_request_latency_seconds_bucket"):
        assert f"ray_{here.kind}_{name}" in ours["metrics"]
    known = {"dp_rank", "pid"} if here.kind == "sglang" else set()  # the manual names these
    for name in ours["metrics"].keys() & rays["metrics"].keys():
        assert set(ours["metrics"][name]) ^ set(rays["metrics"][name]) <= known, name
    assert 500 <= ours["prompt tokens"] <= 520, "it must not count the warm-up"


def test_what_has_no_snapshot_is_served_by_rays_class_with_one_log_line(here, ours):
    variable = {"vllm": "VLLM_MODEL_REDIRECT_PATH", "sglang": "SGLANG_USE_MODELSCOPE"}[here.kind]
    (redirects := here.folder / "redirects.json").write_text("{}")
    env = {variable: str(redirects) if here.kind == "vllm" else "1"}
    seen = here.under_serve("declined", **env, **configs.SHARED_CORES[here.kind])
    assert seen["answer"] == ours["answers"]["chat"]
    assert (seen["status"]["origin"], seen["status"]["cause"]) == ("cold", "not_capturable")
    (line,) = (line for line in seen["log"].splitlines() if "Ray's own class serves chat" in line)
    assert variable in line
    assert variable in seen["status"]["reason"]
