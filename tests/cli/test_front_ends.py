"""Every front end takes every option under one name, and they share one order of precedence."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
import yaml
from typer.testing import CliRunner

import sglang_ext.launcher
import sglang_ext.serve
import vllm_ext.launcher
import vllm_ext.serve
from ray_ckpt import CheckpointError, Engine, Pool, checkpointable
from ray_ckpt.cli.main import app
from ray_ckpt.cli.models_file import ModelsFile
from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gateway import config
from ray_ckpt.lifecycle import startup
from ray_ckpt.serve import launch
from ray_ckpt.serve.decorator import blueprint_of, with_options
from ray_ckpt.serve.server_deployment import parse_arguments
from ray_ckpt.settings import OptionKeywords, Options
from ray_ckpt.workloads.command import launcher as command_launcher
from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.spec import ServerSpec
from ray_ckpt.workloads.server.starter import Starter

TABLE = {
    "store": "s3://bucket/with space",
    "storage_options": {"anon": True, "client_kwargs": {"region_name": "no"}},
    "version": "1.10",
    "depends_on": ["weights", "s3://bucket/tokenizer"],
    "ignore": ["*.pem", "DB_PASSWORD"],
    "network": "private",
    "mode": "off",
}
NOT_SET_BY_USERS = {"publishing", "front_end"}
COMMAND = {"command": ["serve"], "port": 80}


@pytest.fixture
def reached(monkeypatch, folder):
    """Stops each start where it would begin to work, and collects the options that it has."""
    found = []

    def stop(options):
        found.append(options)
        raise CheckpointError("The test has seen the options.")

    monkeypatch.setattr(startup, "start", lambda workload, options: stop(options))
    monkeypatch.setattr(startup, "explain", lambda workload, options: stop(options))
    monkeypatch.setattr(Starter, "__init__", lambda self, spec, *_, **__: stop(spec.options))
    monkeypatch.setattr(ModelsFile, "_call", lambda self, spec, method: stop(spec.options))
    for module in (launcher, command_launcher):
        monkeypatch.setattr(module, "exit_after", lambda program, run: run(None))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    return found


def as_flags(options, prefix="--"):
    return [
        f"{prefix}{name.replace('_', '-')}={json.dumps(item) if isinstance(item, dict) else item}"
        for name, value in options.items()
        for item in (value if isinstance(value, list) else [value])
    ]


def cli(*words):
    CliRunner().invoke(app, words, catch_exceptions=False)


def models_file(model, **top):
    Path("models.yaml").write_text(yaml.safe_dump({"models": {"m": model}, **top}))
    return "models.yaml"


def of_model(model, **top):
    return config.read(models_file(model, **top)).servers["m"].options


def of_application(kind, application):
    bound = application._bound_deployment
    return parse_arguments(kind, *bound.init_args, **bound.init_kwargs).options


def through_pool(options):
    with Pool() as pool:
        pool.add("m", "collections:Counter", gpus=0, **options)
        pool.use("m").__enter__()


def through_launcher(module, options):
    sys.argv[:] = ["launcher", "model", *as_flags(options, "--snapshot-")]
    module.main()


def decorated(**options):
    return checkpointable(**options)(type("Model", (), {}))


# Each function returns the options that it has read, or else runs until `reached` stops it.
FRONT_ENDS = {
    FrontEnd.PYTHON: {
        "Engine.start": lambda it: Engine.start("collections:Counter", **it),
        "Pool.add": through_pool,
        "checkpointable": lambda it: blueprint_of(decorated(**it)).options,
        "explain a class": lambda it: cli("explain", "collections:Counter", *as_flags(it)),
    },
    FrontEnd.BIND: {
        "SGLang.bind": lambda it: of_application(
            "sglang", sglang_ext.serve.SGLang.bind(["m"], **it)
        ),
        "VLLM.bind": lambda it: of_application("vllm", vllm_ext.serve.VLLM.bind(["m"], **it)),
        "Command.bind": lambda it: of_application("command", launch.Command.bind(**COMMAND, **it)),
    },
    FrontEnd.LAUNCHER: {
        "sglang-fast-launch": lambda it: through_launcher(sglang_ext.launcher, it),
        "vllm-fast-launch": lambda it: through_launcher(vllm_ext.launcher, it),
    },
    FrontEnd.COMMAND: {"launch": lambda it: cli("launch", "--port=80", *as_flags(it), "serve")},
    FrontEnd.FILE: {
        "top of a models file": lambda it: of_model(COMMAND, **it),
        "keys of a model": lambda it: of_model({"vllm": "m", **it}),
        "flags of a model": lambda it: of_model({"sglang": as_flags(it, "--snapshot-")}),
        "explain a models file": lambda it: cli("explain", models_file(COMMAND), *as_flags(it)),
        "build a models file": lambda it: cli(
            "build",
            models_file({**COMMAND, "mode": it.pop("mode", None)}),  # a build has no --mode
            *as_flags(it),
        ),
        "sglang_ext.serve:build": lambda it: of_application(
            "sglang", sglang_ext.serve.build({"flags": ["m"], **it})
        ),
        "vllm_ext.serve:build": lambda it: of_application(
            "vllm", vllm_ext.serve.build({"flags": ["m"], **it})
        ),
        "serve.launch:build": lambda it: of_application("command", launch.build(COMMAND | it)),
    },
}
each_front_end = pytest.mark.parametrize(
    ("front_end", "give"),
    [
        pytest.param(front_end, give, id=name)
        for front_end, ways in FRONT_ENDS.items()
        for name, give in ways.items()
    ],
)


def test_the_table_and_the_typed_keywords_have_every_option():
    names = set(Options.__struct_fields__) - NOT_SET_BY_USERS
    assert TABLE.keys() == names == OptionKeywords.__annotations__.keys()
    assert all(getattr(Options(), name) != value for name, value in TABLE.items())


@each_front_end
def test_every_option_arrives(reached, front_end, give):
    with suppress(CheckpointError):
        if options := give(dict(TABLE)):
            reached.append(options)
    assert reached[0] == msgspec.convert({**TABLE, "front_end": front_end.value}, Options)


@each_front_end
def test_a_wrong_value_is_named(reached, front_end, give):
    with pytest.raises(ConfigError, match=r"network is 'bridge'\. It takes host or private"):
        give({"network": "bridge"})


@pytest.mark.parametrize("name", ["store", "version", "mode"])
def test_the_most_specific_place_wins(reached, name):
    top, key, flag, command_line = ({name: it} for it in ("off", "restore", "require", "auto"))
    flags = ["m", *as_flags(flag, "--snapshot-")]
    cli("explain", models_file({"vllm": flags, **key}, **top), *as_flags(command_line))
    found = [
        of_model({"vllm": "m"}, **top),
        of_model({"vllm": "m", **key}, **top),
        of_model({"vllm": flags, **key}, **top),
        of_application("vllm", vllm_ext.serve.VLLM.bind(flags, **key)),
        reached[0],
        blueprint_of(with_options(decorated(**key), command_line)).options,
    ]
    expected = ["off", "restore", "require", "require", "auto", "auto"]
    assert [getattr(options, name) for options in found] == expected


def test_lists_collect_the_items_from_every_place(reached):
    model = {"vllm": "m --snapshot-ignore C --snapshot-ignore=A", "ignore": ["B", "A"]}
    cli("explain", models_file(model, ignore="D"), "--ignore=E")
    assert reached[0].ignore == ("A", "B", "C", "D", "E")


@pytest.mark.parametrize("kind", ["sglang", "vllm", "command"])
def test_a_server_refuses_the_network_of_the_host(kind):
    settings = {"network": "host"} | ({"port": 80} if kind == "command" else {})
    with pytest.raises(ConfigError, match="needs a private network"):
        ServerSpec.parse(kind, ["m"], FrontEnd.PYTHON, settings)
