"""The driver's checkpoint copies GPU memory to a buffer in the process's RAM: it "stages" it."""

from collections.abc import Sequence

CONTEXT_SIZE = 640 << 20  # an empty context on a large GPU, with some to spare


def needed_back(
    before: Sequence[int], after: Sequence[int], staged: int, used: Sequence[int] = ()
) -> dict[int, int]:
    """The free memory that the driver needs to restore one process, by GPU.

    `before` and `after` are each GPU's free memory around the checkpoint, which `staged` bytes.
    `used` are the process's GPUs, if they are known. The difference in free memory includes the
    driver's own overhead, but also what other processes allocated or freed meanwhile. So it is
    kept within what the staged bytes allow.
    """
    freed = {gpu: now - then for gpu, (then, now) in enumerate(zip(before, after, strict=True))}
    freed = {gpu: size for gpu, size in freed.items() if size > 0}
    used = used or list(freed)
    total = sum(freed.values())
    most = staged + CONTEXT_SIZE * len(used)
    if staged // 2 <= total <= most:
        return freed
    return {gpu: (most if total > most else staged) // len(used) for gpu in used}
