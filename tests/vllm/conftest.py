"""A cold start takes most of a minute, so all tests share one capture and one normal launch."""

import json
import os
import shutil
from contextlib import closing

import pytest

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
def new_node(program, tmp_path_factory):
    """Makes the folder of a node that has no snapshot."""
    return lambda: tmp_path_factory.mktemp("node")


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
        flags += ["--host=127.0.0.1", "--worker-extension-cls=tests.vllm.kv_marker.Extension"]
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
