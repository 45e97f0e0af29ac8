"""A cold start takes most of a minute, so all tests share one capture and one normal launch."""

import json
import os
import shutil
from contextlib import closing

import pytest

from tests.support import servers
from tests.support.hub import Hub
from tests.support.pods import FIRST_POD
from tests.support.server_fixtures import launch, restore  # noqa: F401
from tests.support.servers import MODEL, PROJECT, Capture, Launched, node
from tests.vllm.servers import BIN, INFO, ON_CPU

WARMUP = [
    {"url": "/tokenize", "body": {"prompt": "a"}, "headers": {"Authorization": "Bearer other"}},
    {"url": "/v1/models?any=query", "canary": "data.0.id"},
]


@pytest.fixture(scope="session")
def program():
    if not (BIN / "vllm-fast-launch").exists():
        pytest.fail("vLLM is missing. Run: scripts/get-vllm.sh .tools/vllm")
    return BIN / "vllm-fast-launch"


@pytest.fixture(scope="session")
def grammar_file(program, tmp_path_factory):
    """In a node cache. Making it imports all of vLLM."""
    folder = tmp_path_factory.mktemp("flags")
    done = servers.run(program, ["/absent", "--snapshot-mode=require"], node(folder))
    assert "Reading this vLLM's flags" in done.stderr, done.stderr
    (path,) = folder.glob("cache/vllm-flags-*.json")
    return path


@pytest.fixture(scope="session")
def new_node(grammar_file, tmp_path_factory):
    """Makes the folder of a node that has read vLLM's flags, and has no snapshot."""

    def make():
        folder = tmp_path_factory.mktemp("node")
        return shutil.copytree(grammar_file.parent.parent, folder, dirs_exist_ok=True)

    return make


@pytest.fixture(scope="session")
def capture(program, new_node, tiny_model):
    """The first launch, of a gated model that the node does not have yet."""
    folder = new_node()
    (warmup := folder / "warm.jsonl").write_text("\n".join(map(json.dumps, WARMUP)))
    with closing(Hub(MODEL, tiny_model)) as hub:
        hub.in_xet.add("model.safetensors")
        keys = [os.urandom(16).hex(), os.urandom(16).hex()]
        env = node(folder, **hub.environment(folder / "hf"), HARMLESS=os.urandom(16).hex())
        env |= {"PYTHONPATH": str(PROJECT), **FIRST_POD}
        flags = [MODEL, *ON_CPU, f"--snapshot-warmup={warmup}", "--hf-token", hub.token]
        flags += ["--host=127.0.0.1"]
        server = Launched(
            program, [*flags, "--api-key", keys[0]], {**env, "VLLM_API_KEY": keys[1]}, folder
        )
        first = server.observe(keys[0], INFO)
        assert first.info["origin"] == "captured", first.log[-3000:]
        yield Capture(folder, flags, env, hub, [*keys, hub.token], first)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def normal(program, new_node, tiny_model):
    """Plain `vllm serve`, to which the launcher turns for a variable that it declines."""
    folder = new_node()
    flags = [tiny_model, "--served-model-name", MODEL, *ON_CPU, "--host=127.0.0.1"]
    env = node(folder, PROMETHEUS_MULTIPROC_DIR=str(folder))
    return Launched(program, flags, env, folder).observe("none", INFO)
