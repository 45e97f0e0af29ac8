"""Suspends a running server in place, and resumes it."""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.lifecycle.start import log
from ray_ckpt.timing import Phases, describe_phases
from ray_ckpt.workloads.gpu_lock import gpu_lock

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.replica import Replica
    from ray_ckpt.workloads.server.backend import Server


class Sleep:
    """Any number of threads may call it. Each method says whether there was anything to do."""

    def __init__(self, server: Server) -> None:
        self.replica: Replica | None = None  # once it serves
        self.changing = threading.RLock()
        self.is_suspended = self._keeps_context = False
        self._server = server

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
                with gpu_lock(replica.tree.launch.env), phases("gpu"):
                    replica.suspend(phases, keep_context)
            except EngineDied:
                replica.tree.sandbox.kill()  # it may be without its GPU memory
                raise
            except BaseException:
                if not self.is_suspended:
                    with suppress(EngineDied):
                        self._server.proceed(replica.tree)
                raise
            self.is_suspended, self._keeps_context = True, keep_context
            self._log("suspended", phases)
            return True

    def resume(self) -> bool:
        """After an error the server is still suspended, and its requests go on waiting."""
        with self.changing:
            replica = self._started()
            if not self.is_suspended:
                return False
            phases = Phases()
            with gpu_lock(replica.tree.launch.env), phases("gpu"):
                replica.resume(phases)
            with phases("hooks"):
                self._server.proceed(replica.tree)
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

    def _started(self) -> Replica:
        if self.replica is None:
            raise CheckpointError(f"{self.name()} is still starting. Try again once it serves.")
        return self.replica
