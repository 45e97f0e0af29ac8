"""Waits until a command serves, or says promptly why it will not.

A start may take half an hour, so no fixed time limit is both safe and prompt. A command that is
still loading uses the CPU or moves data. One that does neither has stopped loading, so if it does
not serve by then, it probably never will.
"""

import time
from contextlib import closing
from typing import NamedTuple

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node.kernel import read
from ray_ckpt.workloads.command import http_client
from ray_ckpt.workloads.command.processes import Activity, Processes
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.server.spec import ServerSpec

# The seconds for which a command that is not ready may be idle. The shorter limit applies if it
# seems to serve already, on another port or path than the user gave.
IDLE = 60.0
IDLE_IF_MISTAKEN = 10.0
_LONGEST = 3600.0  # the limit for a command that stays busy

# A command is busy if it uses more than this in one second.
_BUSY_CPU_SECONDS = 0.05
_BUSY_BYTES = 64 << 10


class ProbeFailure(NamedTuple):
    """What one probe has found out about a command that does not serve yet."""

    state: str
    fix: str = ""
    is_mistaken: bool = False  # whether it seems to serve, on another port or path


class NotReady(CheckpointError):
    """The command runs, but does not serve."""

    cause = "engine_died"  # in metrics, it has the same label as a command that exited


def wait(tree: Tree, spec: ServerSpec) -> Upstream:
    """Raises EngineDied if the command ends, and NotReady if it runs but does not serve."""
    began = time.monotonic()
    idle = _IdleClock()
    while True:
        running = Processes(tree)
        listening = running.listeners()
        if hosts := sorted({sock.host for sock in listening if sock.port == spec.port}):
            upstream = Upstream.discover(tree, hosts, spec.port)
            if not (problem := probe(upstream, spec.ready, min(spec.timeout or 30, 30))):
                return upstream
            upstream.close()
        else:
            problem = _not_listening(spec.port, {sock.port for sock in listening})
        waited = time.monotonic() - began
        if tree.wait(min(0.02 + waited / 50, 0.5)) is not None:
            raise EngineDied("the command has ended")
        if waited > (limit := spec.timeout or _LONGEST):
            raise NotReady(
                f"is not ready after {limit:g} s: {problem.state}",
                fix=f"{problem.fix} If it needs more time, raise the timeout.".lstrip(),
            )
        limit = IDLE_IF_MISTAKEN if problem.is_mistaken else IDLE
        if not spec.timeout and idle.seconds(running) > limit:
            raise NotReady(
                f"has been idle for {limit:g} s, and {problem.state}",
                fix=f"{problem.fix} To let it wait for longer, set the timeout option.".lstrip(),
            )


def probe(upstream: Upstream, path: str | None, timeout: float) -> ProbeFailure | None:
    """Return None if the command is ready."""
    try:
        if not path:
            with closing(upstream.connect(timeout)):
                return None
        status, _ = http_client.send(upstream, timeout, "GET", path, {}, None)
    except http_client.NotHttp:
        return ProbeFailure(
            f"port {upstream.port} does not speak plain HTTP.",
            "Leave out the ready path.",
            is_mistaken=True,
        )
    except OSError as error:
        return ProbeFailure(f"port {upstream.port} does not answer ({error.strerror or error}).")
    if status == 200:
        return None
    return ProbeFailure(
        f"{path} answers {status}, not 200.", "Check the ready path.", is_mistaken=status < 500
    )


def _not_listening(port: int, others: set[int]) -> ProbeFailure:
    state = f"it does not listen on port {port}"
    if not others:
        return ProbeFailure(f"{state}, or on any other.", "Check that it starts a TCP server.")
    # Workers talk to each other on ports that the kernel chose, long before a server is up.
    ephemeral = int(read("/proc/sys/net/ipv4/ip_local_port_range").partition("\t")[0] or 32768)
    listed = ", ".join(map(str, sorted(others)[:8]))
    return ProbeFailure(
        f"{state}, but on {listed}.",
        "Give the port that it serves on.",
        is_mistaken=min(others) < ephemeral,
    )


class _IdleClock:
    def __init__(self) -> None:
        self._busy_at = self._sampled_at = time.monotonic()
        self._last = Activity(0, 0, False)

    def seconds(self, running: Processes) -> float:
        now = time.monotonic()
        if (elapsed := now - self._sampled_at) >= 1:
            last = self._last
            self._last = running.activity()
            self._sampled_at = now
            if (
                self._last.waits_for_disk
                or abs(self._last.cpu_seconds - last.cpu_seconds) > _BUSY_CPU_SECONDS * elapsed
                or abs(self._last.bytes_moved - last.bytes_moved) > _BUSY_BYTES * elapsed
            ):
                self._busy_at = now
        return self._sampled_at - self._busy_at
