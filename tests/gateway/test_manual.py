"""The examples in the gateway's manual, and the files in examples/gateway."""

import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from ray_ckpt.gateway import config
from tests.support.gateway import Gateway, small
from tests.support.manual import PROJECT, blocks, opening_example
from tests.support.servers import node

EXAMPLES = PROJECT / "examples/gateway"
SCHEMA = EXAMPLES / "models.schema.json"


def output_of(script, env=None):
    return subprocess.check_output(["bash", "-euc", script], env=env, text=True)


def test_a_client_calls_a_gateway_that_has_keys(tmp_path):
    exports, serve = opening_example("docs/gateway-team.md").splitlines()
    key, admin_key = output_of(f"{exports}; echo $RAY_CKPT_API_KEY $RAY_CKPT_ADMIN_KEY").split()
    env = node(tmp_path, RAY_CKPT_API_KEY=key, RAY_CKPT_ADMIN_KEY=admin_key)
    flags = serve.removeprefix("ray-ckpt serve models.yaml").split()
    with Gateway(tmp_path, {"models": {"chat": small("chat")}}, env, flags) as gateway:
        call = opening_example("docs/gateway-clients.md").replace("localhost:8000", gateway.url)
        assert json.loads(output_of(call, gateway.env))["choices"] == [{"text": "chat"}]
        refusal = output_of(call, gateway.env | {"RAY_CKPT_API_KEY": "another"})
        assert json.loads(refusal)["error"]["code"] == "invalid_api_key"


def test_the_schema_is_that_of_the_fields():
    script = PROJECT / "scripts/write-schema.py"
    assert subprocess.check_output([sys.executable, script], text=True) == SCHEMA.read_text()


def test_the_schema_and_the_gateway_accept_every_example(tmp_path):
    pages = ("docs/gateway.md", "docs/gateway-team.md")
    texts = [it for page in pages for it in blocks(page, "yaml") if "\nmodels:" in f"\n{it}"]
    assert len(texts) == 3
    for text in [*texts, (EXAMPLES / "models.yaml").read_text()]:
        jsonschema.validate(yaml.safe_load(text), json.loads(SCHEMA.read_text()))
        (tmp_path / "models.yaml").write_text(text)
        assert config.read(str(tmp_path / "models.yaml")).servers


@pytest.mark.parametrize(
    "text",
    [
        "models: {a: {vllm: m, pinn: true}}",
        "models: {a: {vllm: m, sglang: m}}",
        "models: {a: {command: run}}",
        "models: {a: {vllm: m}}\nmax_awake: 0",
        "models: {a: {vllm: m}}\nkeys: {one: {sha256: the-key-itself}}",
    ],
)
def test_the_schema_refuses_a_mistake(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), json.loads(SCHEMA.read_text()))


@pytest.mark.long
def test_systemd_and_compose_accept_their_files(tmp_path):
    unit = (EXAMPLES / "ray-ckpt.service").read_text().replace("/opt/ray-ckpt", sys.prefix)
    (tmp_path / "ray-ckpt.service").write_text(unit)
    assert output_of(f"systemd-analyze verify {tmp_path}/ray-ckpt.service 2>&1") == ""

    compose = PROJECT / ".tools/conda/bin/docker-compose"
    command = [compose, "--file", EXAMPLES / "compose.yaml", "config", "--format=json"]
    keys = {"RAY_CKPT_API_KEY": "one", "RAY_CKPT_ADMIN_KEY": "other"}
    service = json.loads(subprocess.check_output(command, env=keys))["services"]["gateway"]
    assert service["environment"] == keys
