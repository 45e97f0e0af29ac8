"""Real vLLM serves the model that `vllm serve` does: with all its files and all its state."""

import json
import shutil
import signal
from contextlib import closing

import pytest
import torch

from tests.support.hub import Hub
from tests.support.servers import MODEL, PATIENCE, PROJECT, greedy, node
from tests.support.suspending import tell
from tests.support.tiny_model import WIDTH
from tests.vllm.servers import INFO, ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]

FLAGS = [*ON_CPU, "--host=127.0.0.1"]
DENSE_WIDTH = 24


def with_dense_layer(model, folder):
    """As sentence-transformers saves a model: the last layer's weights are in another format."""
    shutil.copytree(model, folder)
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in modules.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        "2_Dense/config.json": {"in_features": WIDTH, "out_features": DENSE_WIDTH, "bias": False},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    weights = {"linear.weight": torch.randn(DENSE_WIDTH, WIDTH)}
    torch.save(weights, folder / "2_Dense/pytorch_model.bin")
    return folder


def test_a_layer_in_a_subfolder_with_a_download_dir(new_node, tiny_model, launch, tmp_path):
    downloads = tmp_path / "downloads"
    flags = [MODEL, *FLAGS, "--runner=pooling", f"--download-dir={downloads}"]
    folder, answers = new_node(), {}
    with closing(Hub(MODEL, with_dense_layer(tiny_model, tmp_path / "repo"))) as hub:
        env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
        for mode in ("off", "auto", "require"):
            shutil.rmtree(folder / "hf", ignore_errors=True)
            shutil.rmtree(downloads, ignore_errors=True)
            hub.downloads.clear()
            with closing(launch([*flags, f"--snapshot-mode={mode}"], env).ready()) as server:
                (answer,) = server.client().embeddings.create(model=MODEL, input="a b").data
                answers[mode] = answer.embedding
                if mode == "auto":
                    assert server.get(INFO)[1]["origin"] == "captured", server.log[-3000:]
                    launch([*flags, "--snapshot-mode=require"], env).ready().close()  # full caches
            assert bool(hub.downloads) == (mode != "require")
    assert len(answers["off"]) == DENSE_WIDTH
    assert answers["auto"] == answers["require"] == answers["off"]


@pytest.fixture
def with_constant(new_node, tiny_model, launch):
    def start(sink_len):
        flags = [tiny_model, "--served-model-name", MODEL, *FLAGS, "--kv-cache-memory-bytes=64M"]
        flags.append("--worker-extension-cls=tests.vllm.kv_constant.Extension")
        env = node(new_node(), PYTHONPATH=str(PROJECT), SINK_LEN=str(sink_len))
        return launch(flags, env).ready()

    return start


def test_attention_sinks_survive_a_restore_and_a_sleep(with_constant, normal):
    server = with_constant(sink_len=16)
    assert server.get(INFO)[1]["origin"] == "captured", server.log[-3000:]
    assert greedy(server.client()) == normal.tokens
    tell("suspend", server.process.pid)
    tell("resume", server.process.pid)
    assert greedy(server.client(), cache_salt="after") == normal.tokens


def test_a_model_that_needs_its_kv_cache_never_answers_without_it(with_constant, normal):
    server = with_constant(sink_len=0)
    info = server.get(INFO)[1]
    assert info["origin"] == "cold" and "canary" in info["reason"]
    assert greedy(server.client()) == normal.tokens

    tell("suspend", server.process.pid)
    tell("resume", server.process.pid, status=1)
    assert server.process.wait(PATIENCE) == -signal.SIGKILL
    assert "its canary gave another result" in server.log
