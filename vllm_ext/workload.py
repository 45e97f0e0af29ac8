"""A vLLM server, as the lifecycle sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.workloads.server.hooked import HookedServer
from vllm_ext import plan

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from vllm_ext.inside import frontend, worker
else:
    frontend = Unimported("vllm_ext.inside.frontend")
    worker = Unimported("vllm_ext.inside.worker")


class VLLMServer(HookedServer):
    backend = plan.VLLM
    frontend = frontend
    make_plan = staticmethod(plan.make)

    def attach_workers(self, tree: Tree) -> int:
        tree.call_all(worker.install)
        return tree.main.call(frontend.count_workers)

    def pause_gpu_work(self, tree: Tree, keep_cache: bool) -> None:
        super().pause_gpu_work(tree, keep_cache)
        tree.main.call(frontend.pause_gpu_work, keep_cache, timeout=150)

    def unpause_gpu_work(self, tree: Tree) -> None:
        """A single engine is not paused: without requests, it only waits for one."""
        if self._plan.data_parallel_size > 1:
            tree.main.call(frontend.unpause_gpu_work, timeout=150)
