"""The examples of docs/vllm.md are read by the code that they are for."""

import re
import shlex

import yaml

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server.spec import ServerSpec
from tests.support.servers import PROJECT
from vllm_ext import refusals

MANUAL = (PROJECT / "docs/vllm.md").read_text()


def test_commands():
    lines = re.findall(r"^vllm-fast-launch (.*)", MANUAL, re.MULTILINE)
    specs = [ServerSpec.parse("vllm", shlex.split(line), FrontEnd.LAUNCHER) for line in lines]
    assert [spec.options.publishing for spec in specs] == [False, True]


def test_serve_config():
    from vllm_ext.serve import build

    (application,) = yaml.safe_load(MANUAL.split("```yaml")[1].split("```")[0])["applications"]
    assert application["import_path"] == "vllm_ext.serve:build"
    assert build(application["args"])


def test_every_refusal_is_listed():
    fields = [*" ".join(refusals._FIELDS.values()).split(), *refusals._ALLOWED]
    names = [*(f"--{field.replace('_', '-')}" for field in fields), *refusals._VARIABLES]
    assert [name for name in names if f"`{name}" not in MANUAL] == []
