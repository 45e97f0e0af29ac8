"""A --worker-extension-cls that writes a known text into the KV cache, once.

A test can then search a snapshot for the text. The cache's size cannot show whether it was stored,
because most of it is zeros, which take no space.
"""

import struct

from vllm.model_executor.layers.attention import Attention

_forward = Attention.forward
_written = set()


def forward(self, *args, **kwargs):
    cache = self.kv_cache
    if cache.numel() and (id(self), cache.data_ptr()) not in _written:
        _written.add((id(self), cache.data_ptr()))
        row = cache[(-1,) * (cache.dim() - 1)]  # in a block that these tests' requests never reach
        for at in range(8):  # in parts, so that only the KV cache contains the whole text
            (row[at],) = struct.unpack("f", f"KV{at:02}".encode())
        print("Marked the KV cache", flush=True)
    return _forward(self, *args, **kwargs)


Attention.forward = forward


class Extension:
    """Importing this module is all that it does."""
