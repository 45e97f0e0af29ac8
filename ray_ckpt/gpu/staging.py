"""The driver's checkpoint copies GPU memory to a buffer in the process's RAM: it "stages" it."""

import os
from collections.abc import Mapping, Sequence

from ray_ckpt.native import library_path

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


def run_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` for `ray-ckpt run`, with the library that makes the driver's staging faster."""
    library = library_path("staging")
    added = {"RAY_CKPT_KEEP_STAGING": "1"}
    if " " in library:  # LD_PRELOAD cannot name such a path, but the search path can
        folder, library = os.path.split(library)
        added["LD_LIBRARY_PATH"] = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), folder]))
    added["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), library]))
    return {**env, **added}
