"""Keeps an empty KV cache out of a snapshot."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

from ray_ckpt.gpu.inside import unused
from ray_ckpt.workloads.server.errors import Declined


def require_found(server: str, missing_field: str | None) -> None:
    """Decline a server that lacks a private field by which we find its KV cache.

    Its cache would otherwise be stored in every snapshot and saved for every sleep.
    """
    if missing_field:
        raise Declined(
            f"Snapshots do not work with this version of {server}: it has no {missing_field}, "
            "where ray-ckpt looks for its KV cache.",
            fix="Use a version that ray-ckpt supports.",
        )


def clear(tensors: Iterable[Any]) -> None:
    """Make these tensors count as zeros, which take no space in a snapshot.

    Call it before every capture or sleep, with no tensors if the cache must be kept. Whole chunks
    of GPU memory are only declared unused, so just the edges of a tensor are really overwritten.
    """
    import torch

    with torch.inference_mode():
        dense = []
        for tensor in tensors:
            ordered = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
            if ordered.is_contiguous():
                dense.append(ordered.view(-1).view(torch.uint8))
            else:
                tensor.zero_()
        skipped = unused.declare((it.data_ptr(), it.nbytes) for it in dense)
        for tensor, (address, size) in zip(dense, skipped, strict=True):
            start = address - tensor.data_ptr()
            tensor[:start].zero_()
            tensor[start + size :].zero_()
            if tensor.device.type == "cpu":
                _give_pages_back(tensor)


def _give_pages_back(tensor: Any) -> None:
    """Return the tensor's whole pages to the kernel, or CRIU would copy their zeros."""
    first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
