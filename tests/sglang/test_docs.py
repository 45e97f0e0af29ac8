"""The examples of docs/sglang.md are read by the code that they are for."""

import re
import shlex

import yaml

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server import warmup
from ray_ckpt.workloads.server.launcher import usage
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import plan, refusals
from tests.support.servers import PROJECT

MANUAL = (PROJECT / "docs/sglang.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_commands():
    lines = [shlex.split(block.replace("\\\n", "")) for block in blocks("sh")]
    assert {words[0] for words in lines} == {"sglang-fast-launch"}
    serving, building = (
        ServerSpec.parse("sglang", words[1:], FrontEnd.LAUNCHER) for words in lines
    )
    assert building.options.publishing and serving.words[:2] == building.words
    assert warmup.read(PROJECT / building.warmup)


def test_warmup_file(tmp_path):
    (path := tmp_path / "warm.jsonl").write_text(*blocks("json"))
    paths = [request.url for request in warmup.read(path)]
    assert paths == ["/v1/chat/completions", "/v1/completions", "/v1/tokenize"]


def test_serve_config():
    from ray.serve.schema import ServeDeploySchema

    from sglang_ext.serve import build

    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(*blocks("yaml"))).applications
    assert application.import_path == "sglang_ext.serve:build"
    assert build(application.args)


def test_every_flag_of_ours_and_every_refusal_is_listed():
    fields = [*refusals.FIELDS, *refusals.FIELDS_ON_SEVERAL_GPUS]
    names = [f"--{field.replace('_', '-')}" for field in fields]
    names += [
        *refusals.VARIABLES,
        *re.findall(r"--snapshot-[a-z-]+", usage(plan.SGLANG)),
    ]
    assert [name for name in names if f"`{name}" not in MANUAL] == []
