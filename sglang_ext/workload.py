"""An SGLang server, as the lifecycle sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError
from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.rpc.peer import T
from ray_ckpt.workloads.server.hooked import HookedServer
from sglang_ext import plan

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from sglang_ext.inside import barrier, frontend
else:
    barrier = Unimported("sglang_ext.inside.barrier")
    frontend = Unimported("sglang_ext.inside.frontend")


class SGLangServer(HookedServer):
    backend = plan.SGLANG
    frontend = frontend
    make_plan = staticmethod(plan.make)

    def attach_workers(self, tree: Tree) -> int:
        return sum(_in_each_process(tree, barrier.attached))

    def pause_gpu_work(self, tree: Tree, keep_cache: bool) -> None:
        super().pause_gpu_work(tree, keep_cache)
        _in_each_process(tree, barrier.prepare)
        try:
            tree.main.call(frontend.pause_gpu_work, keep_cache)
            _in_each_process(tree, barrier.wait_until_paused)
        except CheckpointError:
            self.unpause_gpu_work(tree)
            raise

    def unpause_gpu_work(self, tree: Tree) -> None:
        tree.call_all(barrier.unpause)


def _in_each_process(tree: Tree, function: Callable[[], T]) -> list[T]:
    return [peer.call(function, timeout=150) for peer in tree.peers()]
