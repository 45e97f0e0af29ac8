"""The manual's examples for vLLM. The shared capture of a tiny model stands for their model."""

import signal

import pytest
import yaml

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server.spec import ServerSpec
from tests.support import servers
from tests.support.manual import PROJECT, blocks, commands, opening_example, text_of
from tests.vllm.servers import INFO
from vllm_ext import plan, refusals


def flags_for(capture, command):
    program, _model, *flags = command
    assert program == "vllm-fast-launch"
    return [*capture.flags, *flags]


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_readmes_second_launch_restores(capture, launch):
    *installation, first, second = commands(opening_example("README.md"))
    assert [first] == [second] == commands(opening_example("docs/vllm.md"))
    server = launch(flags_for(capture, second), capture.env).ready()
    assert server.get(INFO)[1]["origin"] == "restored"
    server.wait_for(lambda: "was restored in" in server.log)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(servers.PATIENCE) == 0

    # This script of `make test-long` runs the commands that come before, in a new environment.
    script = (PROJECT / "scripts/check-install.sh").read_text().replace('"', "")
    assert all(" ".join(words[:2]) in script for words in installation)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_build_job_and_a_server_that_only_restores(program, capture, launch, tmp_path):
    """The build job finds the shared snapshot, so it only checks that this restores."""
    building, serving = commands(opening_example("docs/launchers.md"))
    built = servers.run(program, flags_for(capture, building), capture.env, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    assert "origin=restored" in built.stderr and "is in the store" in built.stderr, built.stderr
    server = launch(flags_for(capture, serving), capture.env).ready()
    assert server.get(INFO)[1]["origin"] == "restored"


def test_commands():
    lines = commands("".join(blocks("docs/vllm.md", "sh")))
    specs = [ServerSpec.parse("vllm", words[1:], FrontEnd.LAUNCHER) for words in lines]
    assert [spec.options.publishing for spec in specs] == [False, True]


def test_serve_config():
    from vllm_ext.serve import build

    application = yaml.safe_load(*blocks("docs/launchers.md", "yaml"))["applications"][0]
    assert application["import_path"] == "vllm_ext.serve:build"
    assert build(application["args"])


def test_every_refusal_is_listed():
    names = [*(f"--{field.replace('_', '-')}" for field in refusals.FIELDS), *refusals.VARIABLES]
    names += plan.NO_OWN_COLLECTIVES
    page = text_of("docs/vllm.md")
    assert [name for name in names if f"`{name}" not in page] == []
