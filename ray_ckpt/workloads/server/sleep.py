"""How a server's requests are paused for a sleep, and how its wake is checked.

A sleep discards the part of the KV cache that is not in use. So until a server has once given the
same canary result after a sleep as before it, the canary runs on both sides of each sleep that
finds the server idle.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.lifecycle.sleep import Sleeper
from ray_ckpt.lifecycle.start import log
from ray_ckpt.node.memory import ram_headroom

if TYPE_CHECKING:
    from ray_ckpt.gpu.sleep_plan import SleepPlan
    from ray_ckpt.lifecycle.replica import Replica
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.workloads.server.backend import Server
    from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder

# We need two equal results in a row. A cached prefix or an abandoned request can change the first.
_CANARY_ATTEMPTS = 3


class ServerSleeper(Sleeper):
    def __init__(self, server: Server) -> None:
        super().__init__(server.name)
        self.replica: Replica | None = None  # the launcher sets this once the server has started
        self._server = server
        self._has_passed_wake = False
        self._has_no_canary = False
        self._canary_before: str | None = None  # what the canary must give after this sleep

    def _running(self) -> Replica:
        if self.replica is None:
            raise CheckpointError(
                f"{self.name} is still starting.", fix="Try again once it serves."
            )
        return self.replica

    @property
    def can_pause_generation(self) -> bool:
        return self._server.can_pause_generation

    def _pause(self, tree: Tree, plan: SleepPlan, timeout: float | None) -> None:
        may_pause = plan.pauses_generation and self.can_pause_generation
        running = self._server.pause_requests(tree, 0 if may_pause else timeout)
        if running and not may_pause:
            raise CheckpointError(
                f"Cannot suspend {self.name}: {running} of its requests or connections did not "
                f"end within {timeout:g} s.",
                fix="Try a longer --timeout. It goes on serving.",
            )
        if not (self._has_passed_wake or self._has_no_canary or running):
            self._canary_before = self._repeatable_canary(tree)
            self._has_no_canary = self._canary_before is None
        order: SleepOrder = {
            "limit": min(plan.conversation_ram, ram_headroom() // 2),
            "ranks": self._server.ranks,
            "is_lazy": plan.has_lazy_cache,
            "at_once": running > 0,
            "is_checked": self._has_passed_wake or self._canary_before is not None,
            "has_canary_now": self._canary_before is not None,
        }
        self._server.pause_gpu_work(tree, order)

    def _unpause(self, tree: Tree) -> None:
        """A server that fails its canary is ended before any request reaches it."""
        self._server.unpause_gpu_work(tree)
        expected, self._canary_before = self._canary_before, None
        if expected is not None:
            self._require_canary(tree, expected)
            # After a sleep that failed, the KV cache was never discarded, so this proves nothing.
            self._has_passed_wake = self.is_sleeping
        self._server.unpause_requests(tree)

    def _repeatable_canary(self, tree: Tree) -> str | None:
        """Run the canary anew, because the weights may have been updated since the capture."""
        previous = None
        try:
            for _ in range(_CANARY_ATTEMPTS):
                result = self._server.canary(tree)
                if result == previous:
                    return result
                previous = result
            problem = "its results differ"
        except Exception as error:
            if tree.poll() is not None:
                raise
            problem = str(error)
        log.warning("%s sleeps without a canary to check its wake: %s", self.name, problem)
        return None

    def _require_canary(self, tree: Tree, expected: str) -> None:
        try:
            if self._server.canary(tree) == expected:
                return
            problem = "gave another result"
        except Exception as error:
            problem = f"failed ({error})"
        ended = EngineDied(
            f"{self.name} was ended, because its canary {problem} after a sleep.",
            fix="Start it again. If this recurs, do not suspend this model, and report it.",
        )
        log.error("%s", ended)  # log first, since the launcher exits as soon as its server does
        tree.sandbox.kill()
        raise ended
