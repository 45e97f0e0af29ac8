"""A --worker-extension-cls that makes the tiny model keep a constant in its KV cache.

It is written once and read at every step, as vLLM's static attention sinks are, which need a GPU.
"""

import os

from vllm.model_executor.layers.attention import Attention

_forward = Attention.forward
_written = set()


def forward(self, *args, **kwargs):
    output, cache = _forward(self, *args, **kwargs), self.kv_cache
    if not cache.numel():
        return output
    last = (-1,) * cache.dim()  # in a block that these tests' requests never reach
    if (id(self), cache.data_ptr()) not in _written:
        _written.add((id(self), cache.data_ptr()))
        cache[last] = 1
    return output * cache[last]


Attention.forward = forward
Attention.sink_len = int(os.environ["SINK_LEN"])  # with 0, the launcher cannot know of the constant


class Extension:
    """Importing this module is all that it does."""
