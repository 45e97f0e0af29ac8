"""The examples of docs/vllm.md are read by the code that they are for."""

import re
import shlex

import yaml

from ray_ckpt.workloads.server.command import Command
from tests.support.servers import PROJECT
from vllm_ext import refusals

MANUAL = (PROJECT / "docs/vllm.md").read_text()


def test_commands():
    lines = re.findall(r"^vllm-fast-launch (.*)", MANUAL, re.MULTILINE)
    assert [Command.parse(shlex.split(line)).create for line in lines] == [False, True]


def test_serve_config():
    from vllm_ext.serve import build

    (application,) = yaml.safe_load(MANUAL.split("```yaml")[1].split("```")[0])["applications"]
    assert application["import_path"] == "vllm_ext.serve:build"
    assert build(application["args"])


def test_every_refusal_is_listed():
    fields = refusals.FIELDS
    names = [*(f"--{field.replace('_', '-')}" for field in fields), *refusals.VARIABLES]
    assert [name for name in names if f"`{name}" not in MANUAL] == []
