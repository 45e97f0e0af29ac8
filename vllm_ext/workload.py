"""A vLLM server, as the lifecycle sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.workloads.server.hooked import HookedServer

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from vllm_ext.inside import frontend, worker
else:
    frontend = Unimported("vllm_ext.inside.frontend")
    worker = Unimported("vllm_ext.inside.worker")


class VLLMServer(HookedServer):
    kind, versions, frontend = "vLLM", "0.26.0 and 0.35.0", frontend

    def attach_workers(self, tree: Tree) -> int:
        tree.call_all(worker.install)
        return tree.main.call(frontend.count_workers)

    def hold(self, tree: Tree, keep_cache: bool) -> None:
        """There is nothing to undo: without requests, vLLM only waits for one."""
        tree.main.call(frontend.hold, keep_cache, timeout=150)
