"""The installed vllm-fast-launch."""

from tests.support.servers import PROJECT

BIN = PROJECT / ".tools/vllm/bin"
ON_CPU = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=1024",
    "--kv-cache-memory-bytes=1G",
]
KV_CACHE_BYTES = 1 << 30
INFO = "/v1/snapshot"


def kv_marker_parts():
    """Four bytes each. The server writes them one by one, so only its KV cache has them joined."""
    return [f"KV{number:02}" for number in range(8)]
