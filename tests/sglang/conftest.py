"""A cold start takes most of a minute, so all tests share one capture and one cold server."""

import os
import shutil
from contextlib import closing

import pytest

from tests.sglang import servers
from tests.sglang.servers import BIN, ON_CPU, WARMUP, Launched
from tests.support.hub import Hub
from tests.support.server_fixtures import launch, restore  # noqa: F401
from tests.support.servers import MODEL, PROJECT, Capture, node


@pytest.fixture(scope="session")
def installed():
    if not (BIN / "sglang-fast-launch").exists():
        pytest.fail("SGLang is missing. Run: scripts/get-sglang.sh .tools/sglang")


@pytest.fixture(scope="session")
def program(installed):
    return BIN / "sglang-fast-launch"


@pytest.fixture(scope="session")
def flags_read(installed, tmp_path_factory):
    """A store and a cache that hold only SGLang's flags. Reading those imports all of SGLang."""
    folder = tmp_path_factory.mktemp("flags")
    done = servers.run(["--model-path=/absent", "--snapshot-mode=require"], node(folder))
    assert "Reading this SGLang's flags" in done.stderr, done.stderr
    return folder


@pytest.fixture(scope="session")
def grammar_file(flags_read):
    (path,) = flags_read.glob("cache/sglang-flags-*.json")
    return path


@pytest.fixture(scope="session")
def capture(flags_read, tiny_model, tmp_path_factory):
    """The first launch, of a gated model that the node does not have yet."""
    folder = tmp_path_factory.mktemp("capture")
    shutil.copytree(flags_read, folder, dirs_exist_ok=True)
    with closing(Hub(MODEL, tiny_model)) as hub:
        key, admin_key = os.urandom(16).hex(), os.urandom(16).hex()
        env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
        env |= {"HARMLESS": os.urandom(16).hex(), "PYTHONPATH": str(PROJECT)}
        (folder / "hf").mkdir()
        (folder / "hf/token").write_text(stored_token := f"hf_{os.urandom(16).hex()}")
        flags = ["--model-path", MODEL, *ON_CPU, "--enable-metrics", f"--snapshot-warmup={WARMUP}"]
        server = Launched(
            [*flags, "--api-key", key], {**env, "SGLANG_ADMIN_API_KEY": admin_key}, folder
        )
        first = server.observe(key, "/server_info")
        assert first.info["snapshot"]["origin"] == "captured", first.log[-3000:]
        yield Capture(folder, flags, env, hub, [key, admin_key, hub.token, stored_token], first)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cold(flags_read, tiny_model, tmp_path_factory):
    """A launch without the privilege to make a sandbox."""
    folder = tmp_path_factory.mktemp("cold")
    shutil.copytree(flags_read, folder, dirs_exist_ok=True)
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    flags = ["--model-path", tiny_model, "--served-model-name", MODEL, *ON_CPU]
    flags += ["--api-key", "cold-key"]
    return Launched(flags, node(folder), folder, unprivileged).observe("cold-key", "/server_info")
