"""The installed sglang-fast-launch."""

import os
import shutil
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from tests.support import servers
from tests.support.hub import Hub
from tests.support.pods import FIRST_POD
from tests.support.servers import MODEL, PROJECT, Capture, node

BIN = PROJECT / ".tools/sglang/bin"
UNHOOKABLE = Path(__file__).parent / "unhookable"
WARMUP = PROJECT / "examples/sglang_warmup.jsonl"
ON_CPU = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--dtype", "float32", "--max-total-tokens", "2048", "--sleep-on-idle"),
    "--enable-cache-report",
]

run = partial(servers.run, BIN / "sglang-fast-launch")
Launched = partial(servers.Launched, BIN / "sglang-fast-launch")


def require_installed():
    fix = "SGLang is missing. Run: scripts/get-sglang.sh .tools/sglang"
    assert (BIN / "sglang-fast-launch").exists(), fix


@contextmanager
def first_launch(model, folder):
    """Of a gated model that the node does not have yet."""
    require_installed()
    with closing(Hub(MODEL, model)) as hub:
        key, admin_key = os.urandom(16).hex(), os.urandom(16).hex()
        env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
        env |= {"HARMLESS": os.urandom(16).hex(), "PYTHONPATH": str(PROJECT), **FIRST_POD}
        (folder / "hf").mkdir()
        (folder / "hf/token").write_text(stored_token := f"hf_{os.urandom(16).hex()}")
        flags = ["--model-path", MODEL, *ON_CPU, f"--snapshot-warmup={WARMUP}"]
        (folder / "shared.yaml").write_text("enable-metrics: true")
        (folder / "first.yaml").write_text(f"enable-metrics: true\napi-key: {key}")
        first_flags = [*flags, "--config", folder / "first.yaml"]
        server = Launched(first_flags, {**env, "SGLANG_ADMIN_API_KEY": admin_key}, folder)
        flags += ["--config", str(folder / "shared.yaml")]
        first = server.observe(key, "/server_info")
        assert first.info["snapshot"]["origin"] == "captured", first.log[-3000:]
        yield Capture(folder, flags, env, hub, [key, admin_key, hub.token, stored_token], first)
    shutil.rmtree(folder)
