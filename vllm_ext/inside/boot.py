"""The engine's main module: sets the hooks, then runs `vllm serve`.

vLLM starts its workers through multiprocessing, so they import this module too, or inherit it.
"""

import os

from ray_ckpt.workloads.server.inside import symmetric_memory
from ray_ckpt.workloads.server.several_gpus import FOR_SNAPSHOTS
from vllm_ext.inside import frontend, private

if os.environ.get(FOR_SNAPSHOTS):
    symmetric_memory.watch()
    private.turn_off_fused_all_reduce()

if __name__ == "__main__":
    frontend.main()
