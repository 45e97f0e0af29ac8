"""The steps that start, capture and restore SGLang or vLLM, whose processes run our hooks."""

from __future__ import annotations

import functools
import os
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied, RestoreFailed
from ray_ckpt.gpu import proof
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.inputs.revisions import TOKEN_VARIABLES
from ray_ckpt.rpc.calls import Fds, Unimported
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.workloads.server import hub, several_gpus
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.errors import Declined, ServerExited
from ray_ckpt.workloads.server.hub_relay import HubRelay

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.snapshot.launch import Launch
    from ray_ckpt.workloads.server.inside import hub_client, step_pauser, symmetric_memory
    from ray_ckpt.workloads.server.inside.frontend import Activation, Frontend
    from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
    from ray_ckpt.workloads.server.plan import Plan
    from ray_ckpt.workloads.server.progress import Progress
    from ray_ckpt.workloads.server.spec import ServerSpec
else:
    hub_client = Unimported("ray_ckpt.workloads.server.inside.hub_client")
    step_pauser = Unimported("ray_ckpt.workloads.server.inside.step_pauser")
    symmetric_memory = Unimported("ray_ckpt.workloads.server.inside.symmetric_memory")

# This file in the run folder marks a snapshot that was taken while the hub could not be reached.
_WITHOUT_HUB = "without-hub"
_CANARY_SECONDS = 150
# With this header, both servers give a request to their first data-parallel group.
_TO_FIRST_GROUP = {"X-Data-Parallel-Rank": "0"}


class HookedServer(Server):
    # Each subclass sets these three.
    backend: Backend
    frontend: Frontend
    make_plan: Callable[[list[str], str | None, dict[str, str]], Plan]

    def __init__(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> None:
        """Raises WrongFlags or Declined if only the server's own launcher can run this."""
        plan = self.make_plan(spec.words, spec.warmup, roots)
        self.kind = self.backend.name
        self.name = f"{self.kind} {plan.model}"
        self.host = plan.fields["host"]
        self.port = plan.fields["port"]
        self.tls = plan.tls
        # If a front end made the flags from keyword arguments, it puts those here to be compared.
        self.settings: dict[str, Any] = {}
        self._words = spec.words
        self._progress = progress
        self._first_answers: list[object] = []  # what the user's canaries answered first
        self._hub = HubRelay(plan.withheld["HF_TOKEN"], progress)
        if plan.changes:
            self.why_no_snapshot = several_gpus.why_as_it_is(
                plan.changes, plan.launch.env, plan.ranks, spec.multi_gpu
            )
        self.shares_gpu_memory = self.why_no_snapshot is not None
        self.is_slowed_for_snapshots = bool(plan.changes and not self.why_no_snapshot)
        self._plan = plan.for_snapshots() if self.is_slowed_for_snapshots else plan
        self._unchanged_plan = plan
        self.ranks = plan.ranks
        self.can_pause_generation = plan.data_parallel_size == 1

    @abstractmethod
    def attach_workers(self, tree: Tree) -> int:
        """Returns how many of the server's ranks are hooked."""

    def launch(self) -> Launch:
        """Add what the check of the inputs needs to ask the hub about further repositories."""
        plan = self._plan
        return msgspec.structs.replace(
            plan.launch,
            revisions_in_key=tuple((repo.name, repo.revision) for repo in plan.repos),
            hub_credentials={
                name: plan.withheld[name] or "" for name in (*TOKEN_VARIABLES, "HF_TOKEN_PATH")
            },
        )

    def identity(self) -> dict[str, str]:
        if self.why_no_snapshot:
            raise self.why_no_snapshot
        return self._plan.identity

    def run_at_full_speed(self) -> None:
        self._plan = self._unchanged_plan
        self.is_slowed_for_snapshots = False
        self.shares_gpu_memory = True

    def initialize(self, tree: Tree) -> None:
        plan = self._plan
        self._progress.step(f"Starting {self.kind}")
        self._hub.listen(tree.sandbox.folder, tree.exit_fd)
        if self.settings:
            self._check_settings(tree)
        flags = plan.flags_for_engine(tree.inside)
        obstacle = self._until_done(tree, self.frontend.start, flags, plan.data_parallel_size)
        obstacle = obstacle or tree.main.call(hub_client.obstacle)
        if not obstacle and self.attach_workers(tree) != plan.ranks:
            obstacle = "its workers were not hooked"
        if obstacle:
            raise Declined(
                f"Snapshots do not work with {self.kind} {plan.identity[self.kind]}: {obstacle}. "
                f"They are known to work with {self.backend.versions}."
            )

    def warmup(self, tree: Tree) -> None:
        from ray_ckpt.workloads.server.warmup import BadAnswer

        self._progress.step("Warming up")
        self._first_answers = []
        try:
            for request in self._plan.warmup:
                request.run(lambda *parts: self._until_done(tree, self.frontend.send, *parts))
        except BadAnswer as error:
            raise ConfigError(f"{self.kind} {error.problem}", fix=error.fix) from None
        self._until_done(tree, self.frontend.warm_up)  # last, since it empties the prefix cache

    def canary(self, tree: Tree) -> str:
        call = functools.partial(tree.main.call, timeout=_CANARY_SECONDS)
        # The last bits of a result may differ between data-parallel groups.
        route = _TO_FIRST_GROUP if self._plan.data_parallel_size > 1 else {}

        def send(
            method: str, path: str, headers: dict[str, str], body: bytes | None
        ) -> tuple[int, bytes]:
            return call(self.frontend.send, method, path, route | headers, body)

        own = b""
        if self._plan.warmup:
            from ray_ckpt.workloads.server.warmup import run_canaries

            # Once it serves, its weights may be updated, and its first answers are then outdated.
            first_answers = [] if self.serving else self._first_answers
            own = run_canaries(self._plan.warmup, send, first_answers)
        built_in = call(self.frontend.canary)  # last, since it may empty the prefix cache
        return xxhash.xxh3_128_hexdigest(own + built_in.encode())

    def quiesce(self, tree: Tree) -> None:
        self._check_downloads(tree)
        self._progress.step("Taking a snapshot")
        self._hub.unlink(tree.sandbox.folder)
        tree.main.call(self.frontend.wait_until_disconnected)
        self.pause_gpu_work(tree, sleep=None)

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        if self._reaches_hub() and os.path.exists(f"{tree.sandbox.folder}/{_WITHOUT_HUB}"):
            raise RestoreFailed(
                "the snapshot was taken without access to the hub, so it may lack files that "
                "this launch would download.",
                fix="Take it again with the hub, or set HF_HUB_OFFLINE=1.",
            )
        self._first_answers = []
        self._hub.listen(tree.sandbox.folder, tree.exit_fd)
        self.unpause_gpu_work(tree)

    def pause_gpu_work(self, tree: Tree, sleep: SleepOrder | None) -> None:
        self._refuse_symmetric_memory(tree)
        tree.call_all(step_pauser.prepare)
        try:
            tree.main.call(self.frontend.pause_gpu_work, sleep, timeout=150)
            for peer in tree.peers():
                peer.call(
                    step_pauser.wait_until_paused, bool(sleep and sleep["at_once"]), timeout=150
                )
        except CheckpointError:
            self.unpause_gpu_work(tree)
            raise

    def unpause_gpu_work(self, tree: Tree) -> None:
        tree.call_all(step_pauser.unpause)

    def pause_requests(self, tree: Tree, timeout: float | None) -> int:
        return tree.main.call(self.frontend.pause_requests, timeout, timeout=None)

    def unpause_requests(self, tree: Tree) -> None:
        tree.main.call(self.frontend.unpause_requests)

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self._progress.done()
        plan = self._plan
        if plan.changes and info.origin != "cold":
            self._progress.say(plan.changes.describe())
            # The copy has passed the canary. That shows right collectives among all ranks only if
            # they form one group.
            if info.origin == "captured" and plan.data_parallel_size == 1:
                proof.remember_pass(self._unchanged_plan.launch.env, plan.ranks)
        if not self.sockets:
            return
        host = self.host or "0.0.0.0"
        bound = self.sockets[0].getsockname()
        port = bound[1] if isinstance(bound, tuple) else self.port  # a Unix socket has none
        address = f"[{host}]" if ":" in host else host
        launch: Activation = {
            "fields": {**plan.fields, "host": host, "port": port},
            "url": f"{'https' if plan.tls else 'http'}://{address}:{port}",
            "tls": plan.tls,
            "env": plan.withheld,
            "flags": plan.shown_flags,
            "snapshot": msgspec.to_builtins(info),
        }
        self.serving = tree
        try:
            tree.main.call(self.frontend.activate, launch, Fds(s.fileno() for s in self.sockets))
        except BaseException:
            self.serving = None
            raise
        for sock in self.sockets:
            sock.close()  # or our copy would keep the port open after the server has closed its own

    def output(self, stream: int, data: bytes) -> bool:
        return self._progress.write_above(stream, data)

    def _refuse_symmetric_memory(self, tree: Tree) -> None:
        if self.is_slowed_for_snapshots:
            tree.call_all(symmetric_memory.refuse_if_used)

    def _check_settings(self, tree: Tree) -> None:
        if names := self._until_done(tree, self.frontend.misread, self._words, self.settings):
            raise Declined(f"No flag of {self.kind} gives {', '.join(names)} the same value.")

    def _reaches_hub(self) -> bool:
        """False if a repository in the flags was resolved from the hub's cache on this node."""
        return all(repo.reachable for repo in self._plan.repos)

    def _check_downloads(self, tree: Tree) -> None:
        """Refuse a capture after a failed download.

        A server may start without a file that it cannot get, and every copy would lack it too.
        """
        plan = self._plan
        hub.check_loaded(plan.repos, plan.launch.env, plan.download_dir)
        if not self._reaches_hub():
            Path(tree.sandbox.folder, _WITHOUT_HUB).touch()
        elif failures := list(self._hub.failures.items()):
            request, why = failures[0]
            raise InputsChanged(
                f"a request to the hub failed ({request}: {why}), so {self.kind} may have started "
                "without a file. A later start captures again.",
                fix="Where the hub cannot be reached, set HF_HUB_OFFLINE=1.",
            )

    def _until_done(self, tree: Tree, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call the HTTP server with no time limit. Raise ServerExited if it ends meanwhile."""
        try:
            return tree.main.call(function, *args, timeout=None)
        except ConfigError:
            raise
        except CheckpointError as error:
            # A request breaks off a moment before the process that failed is gone.
            status = tree.wait(30 if isinstance(error, EngineDied) else 5)
            if status is None:
                raise
        raise ServerExited(self.kind, status)
