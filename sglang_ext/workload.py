"""An SGLang server, as the lifecycle sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError
from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.rpc.peer import T
from ray_ckpt.workloads.server.hooked import HookedServer

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree
    from sglang_ext.inside import barrier, frontend
else:
    barrier = Unimported("sglang_ext.inside.barrier")
    frontend = Unimported("sglang_ext.inside.frontend")


class SGLangServer(HookedServer):
    kind, versions, frontend = "SGLang", "0.5.17 and 1.0.1", frontend

    def attach_workers(self, tree: Tree) -> int:
        return sum(_in_each_process(tree, barrier.attached))

    def hold(self, tree: Tree, keep_cache: bool) -> None:
        _in_each_process(tree, barrier.prepare)
        try:
            tree.main.call(frontend.hold, keep_cache)
            _in_each_process(tree, barrier.wait_held)
        except CheckpointError:
            self.unhold(tree)
            raise

    def unhold(self, tree: Tree) -> None:
        _in_each_process(tree, barrier.resume)


def _in_each_process(tree: Tree, function: Callable[[], T]) -> list[T]:
    return [peer.call(function, timeout=150) for peer in tree.peers()]
