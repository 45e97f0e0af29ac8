"""The installed vllm-fast-launch."""

from tests.support.servers import PROJECT

BIN = PROJECT / ".tools/vllm/bin"
ON_CPU = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=1024",
    "--kv-cache-memory-bytes=1G",
    "--enable-prompt-tokens-details",
]
KV_CACHE_BYTES = 1 << 30
INFO = "/v1/snapshot"
KV_MARKER = "KV00KV01KV02KV03KV04KV05KV06KV07"  # kv_marker.py writes it into the KV cache
