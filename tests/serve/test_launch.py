"""`ray-ckpt launch` as a deployment."""

import pkgutil

import httpx
import pytest
import yaml
from ray import serve

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.launch import Command, build
from tests.support.gateway import small
from tests.support.proxy_behaviours import BEHAVIOURS, Proxied
from tests.support.ray_cluster import PROJECT, deploy


@pytest.mark.long
@pytest.mark.slow
def test_a_command_is_captured_and_its_copies_serve(cluster):
    command = small("a", 8000)["command"]
    settings = {"command": command, "port": 8000, "ready": "/state"}
    deploy(serve.RunTarget(build(settings), name="first", route_prefix="/first"))
    copy = Command.bind(**settings, mode="require")
    deploy(serve.RunTarget(copy, name="copy", route_prefix="/a/copy"))

    first = httpx.get(f"{cluster.url}/first/state").json()
    restored = httpx.get(f"{cluster.url}/a/copy/state/x%2Fy%20z").json()
    assert first["born"] == restored["born"]
    assert first["random"] != restored["random"]
    assert restored["target"] == "/state/x%2Fy%20z"
    for behaviour in BEHAVIOURS:
        behaviour(Proxied(f"{cluster.url}/a/copy"))


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"port": 80}, "must be a list"),
        ({"command": ["serve"]}, "A command needs `port:`"),
        ({"command": ["serve"], "port": 80, "listen": "x:1"}, "no setting listen"),
        ({"command": ["serve"], "port": 80, "mode": "create"}, "mode is 'create'"),
    ],
)
def test_wrong_arguments_fail_when_the_application_is_built(args, said):
    with pytest.raises(ConfigError, match=said):
        build(args)


def test_the_example_builds():
    (config,) = yaml.safe_load((PROJECT / "examples/launch_serve.yaml").read_text())["applications"]
    assert isinstance(
        pkgutil.resolve_name(config["import_path"])(config["args"]), serve.Application
    )
    assert config["deployments"][0]["name"] == Command.name
