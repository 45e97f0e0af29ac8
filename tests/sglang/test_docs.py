"""The manual's examples for SGLang. The shared capture of a tiny model stands for their model."""

import re

import pytest
import yaml

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server import warmup
from ray_ckpt.workloads.server.launcher import usage
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import plan, refusals
from tests.support.manual import PROJECT, blocks, commands, opening_example, text_of


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_later_launch_restores(capture, launch):
    ((program, model_flag, _model, *flags),) = commands(opening_example("docs/sglang.md"))
    assert (program, model_flag) == ("sglang-fast-launch", capture.flags[0])
    server = launch([*capture.flags, *flags], capture.env).ready()
    assert server.get("/server_info")[1]["snapshot"]["origin"] == "restored"


def test_commands():
    lines = commands("".join(blocks("docs/sglang.md", "sh")))
    assert {words[0] for words in lines} == {"sglang-fast-launch"}
    serving, building = (
        ServerSpec.parse("sglang", words[1:], FrontEnd.LAUNCHER) for words in lines
    )
    assert building.options.publishing and serving.words[:2] == building.words
    assert warmup.read(PROJECT / building.warmup)


def test_warmup_file(tmp_path):
    (path := tmp_path / "warm.jsonl").write_text(*blocks("docs/launchers.md", "json"))
    paths = [request.url for request in warmup.read(path)]
    assert paths == ["/v1/chat/completions", "/v1/completions", "/v1/tokenize"]


def test_serve_config():
    from ray.serve.schema import ServeDeploySchema

    from sglang_ext.serve import build

    config = yaml.safe_load(*blocks("docs/launchers.md", "yaml"))
    application = ServeDeploySchema.model_validate(config).applications[1]
    assert application.import_path == "sglang_ext.serve:build"
    assert build(application.args)


def test_every_flag_of_ours_is_listed():
    flags = re.findall(r"--snapshot-[a-z-]+", usage(plan.SGLANG))
    page = text_of("docs/options.md")
    assert [flag for flag in flags if f"`{flag}`" not in page] == []


def test_every_refusal_is_listed():
    fields = [*refusals.FIELDS, *refusals.SHARING_FIELDS]
    names = [*(f"--{field.replace('_', '-')}" for field in fields), *refusals.VARIABLES]
    names += refusals.SHARING_VARIABLES
    page = text_of("docs/sglang.md")
    assert [name for name in names if f"`{name}" not in page] == []
