"""What went the driver's own way: it stages a process's GPU memory in that process's RAM."""

from collections.abc import Sequence

CONTEXT_SIZE = 640 << 20  # an empty context on a large GPU, with some to spare


def resident(pid: int) -> int:
    """The process's RAM, apart from files. It grows by what a checkpoint stages."""
    with open(f"/proc/{pid}/status", errors="replace") as status:
        kinds = ("RssAnon:", "RssShmem:")
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith(kinds))


def needed_back(
    before: Sequence[int], after: Sequence[int], staged: int, used: Sequence[int] = ()
) -> dict[int, int]:
    """The memory that a restore will take, by GPU, from what was free around the checkpoint.

    NVML's own list goes by the host's PIDs, which a container does not know. Others may allocate
    or free meanwhile, so an unlikely difference gives way to the bytes that were staged.
    """
    freed = {gpu: now - then for gpu, (then, now) in enumerate(zip(before, after, strict=True))}
    freed = {gpu: size for gpu, size in freed.items() if size > 0}
    used = used or list(freed)
    if staged // 2 <= sum(freed.values()) <= staged + CONTEXT_SIZE * len(used):
        return freed
    return {gpu: staged // len(used) for gpu in used}
