"""An SGLang server, as the lifecycle sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray_ckpt.rpc.calls import Unimported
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
        return sum(peer.call(barrier.attached, timeout=150) for peer in tree.peers())
