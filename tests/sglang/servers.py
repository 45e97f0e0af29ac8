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
]

run = partial(servers.run, BIN / "sglang-fast-launch")
Launched = partial(servers.Launched, BIN / "sglang-fast-launch")


def require_installed():
    fix = "SGLang is missing. Run: scripts/get-sglang.sh .tools/sglang"
    assert (BIN / "sglang-fast-launch").exists(), fix


def read_flags(folder):
    """A store and a cache that hold only SGLang's flags. Reading those imports all of SGLang."""
    require_installed()
    done = run(["--model-path=/absent", "--snapshot-mode=require"], node(folder))
    assert "Reading this SGLang's flags" in done.stderr, done.stderr
    return folder


@contextmanager
def first_launch(flags_read, model, folder):
    """Of a gated model that the node does not have yet."""
    shutil.copytree(flags_read, folder, dirs_exist_ok=True)
    with closing(Hub(MODEL, model)) as hub:
        key, admin_key = os.urandom(16).hex(), os.urandom(16).hex()
        env = node(folder, **hub.environment(folder / "hf"), HF_TOKEN=hub.token)
        env |= {"HARMLESS": os.urandom(16).hex(), "PYTHONPATH": str(PROJECT), **FIRST_POD}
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
