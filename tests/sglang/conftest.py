"""A cold start takes most of a minute, so all tests share one capture and one cold server."""

import dataclasses
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.sglang import servers
from tests.sglang.hub import Hub, cached
from tests.sglang.servers import BIN, MODEL, ON_CPU, PATIENCE, WARMUP, Launched, greedy


@dataclasses.dataclass
class Observed:
    """What a server did, noted before it was stopped."""

    tokens: list
    info: dict
    log: str
    status: int


@dataclasses.dataclass
class Capture:
    folder: Path
    flags: list
    env: dict
    hub: Hub
    secrets: list
    first: Observed


def observe(server, key):
    with closing(server):
        server.ready()
        tokens, (_, info) = greedy(server.client(key)), server.get("/server_info", key)
        server.process.send_signal(signal.SIGTERM)
        return Observed(tokens, info, server.log, server.process.wait(PATIENCE))


@pytest.fixture(scope="session")
def installed():
    if not (BIN / "sglang-fast-launch").exists():
        pytest.fail("SGLang is missing. Run: scripts/get-sglang.sh .tools/sglang")


@pytest.fixture(scope="session")
def grammar_file(installed, tmp_path_factory):
    path = tmp_path_factory.mktemp("grammar") / "grammar.json"
    with path.open("wb") as out:
        describe = [BIN / "python", "-m", "sglang_ext.inside.describe", "describe"]
        subprocess.run([*describe, str(out.fileno())], pass_fds=[out.fileno()], check=True)
    return path


@pytest.fixture(scope="session")
def capture(installed, tmp_path_factory):
    """The first launch, of a gated model that the node does not have yet."""
    folder = tmp_path_factory.mktemp("capture")
    with closing(Hub(MODEL, cached(MODEL))) as hub:
        key, admin_key = os.urandom(16).hex(), os.urandom(16).hex()
        env = servers.node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
        env |= {"HARMLESS": os.urandom(16).hex(), "PYTHONPATH": str(servers.PROJECT)}
        (folder / "hf").mkdir()
        (folder / "hf/token").write_text(stored_token := f"hf_{os.urandom(16).hex()}")
        flags = ["--model-path", MODEL, *ON_CPU, "--enable-metrics", f"--snapshot-warmup={WARMUP}"]
        server = Launched(
            [*flags, "--api-key", key], {**env, "SGLANG_ADMIN_API_KEY": admin_key}, folder
        )
        first = observe(server, key)
        assert first.info["snapshot"]["origin"] == "captured", first.log[-3000:]
        yield Capture(folder, flags, env, hub, [key, admin_key, hub.token, stored_token], first)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cold(installed, tmp_path_factory):
    """A launch without the privilege to make a sandbox."""
    folder = tmp_path_factory.mktemp("cold")
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    flags = ["--model-path", MODEL, *ON_CPU, "--api-key", "cold-key"]
    return observe(Launched(flags, servers.node(folder), folder, unprivileged), "cold-key")


@pytest.fixture
def launch(tmp_path):
    with ExitStack() as stack:
        yield lambda flags, env: stack.enter_context(closing(Launched(flags, env, tmp_path)))


@pytest.fixture
def restore(capture, launch):
    """Starts a server from the shared snapshot. It cannot fall back to a cold start."""

    def start(*flags, **env):
        return launch([*capture.flags, "--snapshot-mode=require", *flags], {**capture.env, **env})

    return start
