"""Keeps a KV cache out of a snapshot."""

import ctypes
import mmap
from typing import Any


def clear(tensor: Any) -> None:
    """Zeros are not stored. In host memory, give the pages back too, or CRIU would copy them."""
    import torch

    with torch.inference_mode():
        tensor.zero_()
    if tensor.device.type == "cpu" and tensor.is_contiguous():
        first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
