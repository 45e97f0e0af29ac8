"""The examples in the gateway's manual."""

import json
import subprocess

from tests.support.gateway import Gateway, small
from tests.support.manual import opening_example
from tests.support.servers import node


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
