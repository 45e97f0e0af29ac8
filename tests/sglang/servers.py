"""The installed sglang-fast-launch."""

from functools import partial
from pathlib import Path

from tests.support import servers
from tests.support.servers import PROJECT

BIN = PROJECT / ".tools/sglang/bin"
UNHOOKABLE = Path(__file__).parent / "unhookable"
WARMUP = PROJECT / "examples/sglang_warmup.jsonl"
ON_CPU = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--dtype", "float32", "--max-total-tokens", "2048", "--sleep-on-idle"),
]

run = partial(servers.run, BIN / "sglang-fast-launch")
Launched = partial(servers.Launched, BIN / "sglang-fast-launch")
