"""Keeps the part of a KV cache that is not in use out of a snapshot or a sleep."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ray_ckpt.gpu.inside import unused
from ray_ckpt.workloads.server.errors import Declined

if TYPE_CHECKING:  # it imports NumPy, which not every process of a server needs
    from ray_ckpt.workloads.server.inside.paged_cache import Mask, PagedCache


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


def clear(tensors: Iterable[Any], overwrite: bool = False) -> None:
    """Make these tensors count as zeros, which take no space in a snapshot.

    Whole chunks of GPU memory are only declared unused, so without `overwrite` just a tensor's
    edges are really overwritten.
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
            tensor[: start + size * overwrite].zero_()
            tensor[start + size :].zero_()
            if tensor.device.type == "cpu":
                _give_pages_back(tensor.data_ptr(), tensor.nbytes)


def drop_unused(cache: PagedCache, used: Mask) -> None:
    """Leave the other slots out of the next sleep. They come back as zeros, or as they were."""
    ranges = cache.unused_ranges(used)
    if cache.is_on_gpu:
        unused.declare(ranges)
    else:
        for address, size in ranges:
            _give_pages_back(address, size)
            for edge in (address, address + size - min(size, mmap.PAGESIZE)):
                ctypes.memset(edge, 0, min(size, mmap.PAGESIZE))


def _give_pages_back(address: int, size: int) -> None:
    """Return the whole pages of a range to the kernel, or CRIU would copy their zeros."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
