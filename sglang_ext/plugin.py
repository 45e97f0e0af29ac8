"""The SGLang plugin. Every SGLang process loads it; only those that we started are hooked."""

import os

NAME = "ray_ckpt"
SWITCH = "SGLANG_FAST_LAUNCH"


def register() -> None:
    if not os.environ.get(SWITCH):
        return
    import multiprocessing

    from ray_ckpt.workloads.server.several_gpus import FOR_SNAPSHOTS
    from sglang_ext.inside import barrier, frontend, symmetric_memory

    if multiprocessing.parent_process() is None:
        frontend.install()
    else:
        barrier.install()
        if os.environ.get(FOR_SNAPSHOTS):
            symmetric_memory.turn_off()
