"""Estimates the GPU memory that the driver's checkpoint copies to host RAM."""

from collections.abc import Sequence

CONTEXT_SIZE = 640 << 20  # an empty context on a large GPU, with some to spare


def needed_back(
    before: Sequence[int], after: Sequence[int], staged: int, used: Sequence[int] = ()
) -> dict[int, int]:
    """The memory that a restore will take, by GPU, from what was free around the checkpoint.

    NVML's own list goes by the host's PIDs, which a container does not know. Others may allocate
    or free meanwhile, so an implausible difference is replaced by the bytes that were staged.
    """
    freed = {gpu: now - then for gpu, (then, now) in enumerate(zip(before, after, strict=True))}
    freed = {gpu: size for gpu, size in freed.items() if size > 0}
    used = used or list(freed)
    if staged // 2 <= sum(freed.values()) <= staged + CONTEXT_SIZE * len(used):
        return freed
    return {gpu: staged // len(used) for gpu in used}
