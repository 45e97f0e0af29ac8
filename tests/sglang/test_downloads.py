"""Real SGLang decides what it downloads, and only a start that got all of it is shared."""

import shutil
from contextlib import closing

import pytest

from tests.sglang.servers import ON_CPU, run
from tests.support.hub import Hub
from tests.support.ports import free_port
from tests.support.servers import MODEL, greedy, node

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]


@pytest.fixture
def hub(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("repo"), dirs_exist_ok=True)
    (folder / "original").mkdir()
    (folder / "original/params.json").write_text("{}")
    with closing(Hub(MODEL, folder)) as hub:
        yield hub


def test_a_snapshot_from_the_cache_alone_is_not_for_a_launch_that_reaches_the_hub(
    hub, tmp_path_factory, launch, cold
):
    folder = tmp_path_factory.mktemp("node")
    online = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
    offline = {**online, "HF_HUB_OFFLINE": "1"}
    cached = folder / "hf/hub" / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(hub.folder, cached / "snapshots" / hub.commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(hub.commit)
    flags = ["--model-path", MODEL, *ON_CPU]

    assert run([*flags, "--snapshot-mode=create"], offline, cwd=folder).returncode == 0
    assert hub.requests == []
    server = launch([*flags, "--snapshot-mode=require"], offline).ready()
    assert greedy(server.client()) == cold.tokens

    refused = run([*flags, "--snapshot-mode=require", "--port=0"], online, cwd=folder)
    assert refused.returncode == 1 and "taken without access to the hub" in refused.stderr


def test_a_start_during_which_the_hub_failed_is_not_captured(hub, tmp_path_factory, launch, cold):
    folder = tmp_path_factory.mktemp("node")
    env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
    hub.is_failing = lambda path: path.endswith("/hf_quant_config.json")

    server = launch(["--model-path", MODEL, *ON_CPU], env).ready()

    start = server.get("/server_info")[1]["snapshot"]
    assert start["origin"] == "cold" and "hf_quant_config.json: status 500" in start["reason"]
    assert greedy(server.client()) == cold.tokens


def test_quantization_gets_every_json_file_and_the_last_word_is_plain_sglangs(
    installed, hub, tmp_path_factory
):
    """SGLang refuses FP8 for this FP32 model, but only after it has downloaded those files."""
    folder = tmp_path_factory.mktemp("node")
    env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)

    done = run(["--model-path", MODEL, *ON_CPU, "--quantization=fp8", f"--port={free_port()}"], env)

    ours, _, plain = done.stderr.partition("Starting cold. SGLang exited with status")
    refusal = "not supported for quantization method fp8"
    assert refusal in ours and refusal in plain and done.returncode != 0
    assert "original/params.json" in hub.downloads
