"""Suspends a running server in place, and resumes it.

Until a server has woken once with an unchanged canary, each sleep is checked with the canary.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.lifecycle.start import log
from ray_ckpt.timing import Phases, describe_phases
from ray_ckpt.workloads.gpu_lock import gpu_lock

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.replica import Replica
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.workloads.server.backend import Server

# A cached prefix or an abandoned request can change the first result, and two must be equal.
_CANARY_ATTEMPTS = 3


class Sleep:
    """Any number of threads may call it. Each method says whether there was anything to do."""

    def __init__(self, server: Server) -> None:
        self.replica: Replica | None = None  # once it serves
        self.changing = threading.RLock()
        self.is_suspended = self._keeps_context = False
        self._server = server
        self._has_passed_wake = False
        self._canary_before: str | None = None  # what the canary must give after this sleep

    def name(self) -> str:
        return self._server.name

    def suspend(self, keep_context: bool, timeout: float | None) -> bool:
        """After an error other than EngineDied, the server is as it was."""
        with self.changing:
            replica = self._started()
            if self.is_suspended and (keep_context or not self._keeps_context):
                return False
            phases = Phases()
            try:
                if not self.is_suspended:
                    with phases("drain"):
                        self._drain(replica, timeout)
                        self._hold(replica.tree)
                with gpu_lock(replica.tree.launch.env), phases("gpu"):
                    replica.suspend(phases, keep_context)
            except EngineDied:
                replica.tree.sandbox.kill()  # it may be without its GPU memory
                raise
            except BaseException:
                if not self.is_suspended:
                    self._proceed(replica.tree)
                raise
            self.is_suspended, self._keeps_context = True, keep_context
            self._log("suspended", phases)
            return True

    def resume(self) -> bool:
        """After an error other than EngineDied, it is still suspended and its requests wait."""
        with self.changing:
            replica = self._started()
            if not self.is_suspended:
                return False
            phases = Phases()
            with gpu_lock(replica.tree.launch.env), phases("gpu"):
                replica.resume(phases)
            is_checked = self._canary_before is not None
            with phases("hooks"):
                self._proceed(replica.tree)
            self._has_passed_wake = self._has_passed_wake or is_checked
            self.is_suspended = False
            self._log("resumed", phases)
            return True

    def _log(self, verb: str, phases: Phases) -> None:
        report = phases.report()
        shown = " ".join(describe_phases(report))
        log.info("%s was %s in %.2f s [%s]", self.name(), verb, report["total"], shown)

    def _drain(self, replica: Replica, timeout: float | None) -> None:
        if running := self._server.drain(replica.tree, timeout):
            raise CheckpointError(
                f"Cannot suspend {self.name()}: {running} of its requests or connections did not "
                f"end within {timeout:g} s. Try a longer --timeout. It goes on serving."
            )

    def _hold(self, tree: Tree) -> None:
        """Without a canary to show that the model can do without its KV cache, that is kept."""
        if self._has_passed_wake:
            self._server.hold(tree, keep_cache=False)
        else:
            self._canary_before = self._repeatable_canary(tree)
            self._server.hold(tree, keep_cache=self._canary_before is None)

    def _repeatable_canary(self, tree: Tree) -> str | None:
        """The capture's result will not do, since the weights may have been updated since."""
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
        log.warning("%s sleeps without a canary to check its wake: %s", self.name(), problem)
        return None

    def _proceed(self, tree: Tree) -> None:
        """Let requests in again. A server that fails its canary is ended before any reaches it."""
        self._server.unhold(tree)
        expected, self._canary_before = self._canary_before, None
        if expected is not None and (problem := self._canary_problem(tree, expected)):
            message = (
                f"{self.name()} was ended, because its canary {problem} after a sleep. Start it "
                "again. If this recurs, do not suspend this model, and report it."
            )
            log.error("%s", message)  # first, since the launcher exits with its server
            tree.sandbox.kill()
            raise EngineDied(message)
        self._server.proceed(tree)

    def _canary_problem(self, tree: Tree, expected: str) -> str | None:
        try:
            return None if self._server.canary(tree) == expected else "gave another result"
        except Exception as error:
            return f"failed ({error})"

    def _started(self) -> Replica:
        if self.replica is None:
            raise CheckpointError(f"{self.name()} is still starting. Try again once it serves.")
        return self.replica
