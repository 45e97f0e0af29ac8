"""The Serve deployment, and vLLM's own classes inside the user's."""

import json
import re
import subprocess

import pytest

from ray_ckpt.errors import ConfigError
from tests.support.servers import PROJECT, node
from tests.vllm.servers import BIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), pytest.mark.usefixtures("folder")]


def python(env, *words):
    done = subprocess.run([BIN / "python", *words], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def under_serve(env, *words):
    output = python(env, "-P", "-m", "tests.vllm.under_serve", *words)
    return json.loads(re.search("^SEEN (.*)", output, re.MULTILINE)[1])


@pytest.mark.long
def test_the_deployment_restores_the_launchers_snapshot(capture, normal, tmp_path):
    seen = under_serve(capture.env, "server", tmp_path, *capture.flags, "--snapshot-mode=require")
    assert (seen["info"]["origin"], seen["info"]["key"]) == ("restored", capture.first.info["key"])
    assert list(map(tuple, seen["tokens"])) == normal.tokens


@pytest.mark.long
def test_the_example_around_async_llm(program, tiny_model, tmp_path):
    env = node(tmp_path, PYTHONPATH=str(PROJECT))
    first, second = under_serve(env, "class", tmp_path, tiny_model)
    assert (first["origin"], second["origin"]) == ("captured", "restored")
    assert first["text"] == second["text"] != ""
    assert first["sampled"] != second["sampled"]


@pytest.mark.long
def test_the_manuals_class_around_llm(program, tiny_model, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/vllm.md").read_text(), re.DOTALL)
    on_cpu = f"{str(tiny_model)!r}, enforce_eager=True, kv_cache_memory_bytes=1 << 27"
    (page := tmp_path / "page.py").write_text(code.replace('"Qwen/Qwen3-0.6B"', on_cpu))
    runs = (python(node(tmp_path), page) for _ in range(2))
    first, second = (re.findall(r"^(captured|restored|cold) (.*)", out, re.M)[0] for out in runs)
    assert (first[0], second[0]) == ("captured", "restored")
    assert first[1] == second[1]


def test_wrong_arguments_fail_when_the_application_is_built():
    from vllm_ext.serve import build

    with pytest.raises(ConfigError, match="There is no setting port"):
        build({"flags": ["m"], "port": 80})
