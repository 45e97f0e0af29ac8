"""The SGLang plugin. Every SGLang process loads it; only those that we started are hooked."""

import os

NAME = "ray_ckpt"
SWITCH = "SGLANG_FAST_LAUNCH"


def register() -> None:
    if not os.environ.get(SWITCH):
        return
    import multiprocessing

    from sglang_ext.inside import barrier, frontend

    if multiprocessing.parent_process() is None:
        frontend.install()
    else:
        barrier.install()
