"""The examples in the gateway's manual, and the files in examples/gateway."""

import json
import os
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


def test_a_colleague_gets_a_key_and_an_operator_steers_the_model(tmp_path):
    env = node(tmp_path, PATH=f"{sys.prefix}/bin:{os.environ['PATH']}", RAY_CKPT_ADMIN_KEY="admin")
    made = output_of(opening_example("docs/gateway-team.md").strip() + " 2>&1", env)
    key, entry = made.split("\n", 1)
    file = {"models": {"chat": small("chat")}, "keys": yaml.safe_load(entry)}
    with Gateway(tmp_path, file, env) as gateway:
        call = opening_example("docs/gateway-clients.md").replace("localhost:8000", gateway.url)
        answer = output_of(call, env | {"RAY_CKPT_API_KEY": key})
        assert json.loads(answer)["choices"] == [{"text": "chat"}]

        steer = opening_example("docs/gateway-operating.md")
        said = output_of(steer, env | {"RAY_CKPT_URL": gateway.url})
        assert "Starting python" in said and "chat is unloaded" in said
        assert gateway.status()["chat"]["origin"] == "restored"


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
