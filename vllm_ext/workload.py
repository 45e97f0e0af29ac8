"""A vLLM server, as the lifecycle sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.workloads.server.hooked import HookedServer
from vllm_ext import plan

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
    from vllm_ext.inside import engine_core, frontend, worker
else:
    engine_core = Unimported("vllm_ext.inside.engine_core")
    frontend = Unimported("vllm_ext.inside.frontend")
    worker = Unimported("vllm_ext.inside.worker")


class VLLMServer(HookedServer):
    backend = plan.VLLM
    frontend = frontend
    make_plan = staticmethod(plan.make)

    def attach_workers(self, tree: Tree) -> int:
        tree.call_all(worker.install)
        tree.call_all(engine_core.install)
        return tree.main.call(frontend.count_workers)

    def pause_gpu_work(self, tree: Tree, sleep: SleepOrder | None) -> None:
        """A capture need not block the engine: without requests, it only waits for one."""
        if sleep:
            return super().pause_gpu_work(tree, sleep)
        self._refuse_symmetric_memory(tree)
        tree.main.call(frontend.empty_cache, timeout=150)

    def unpause_gpu_work(self, tree: Tree) -> None:
        super().unpause_gpu_work(tree)
        if self._plan.data_parallel_size > 1:
            tree.main.call(frontend.unpause_gpu_work, timeout=150)
