"""A server whose processes we hook, such as SGLang or vLLM, as the lifecycle sees it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
import xxhash

from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.workloads.server import hub
from ray_ckpt.workloads.server.backend import Server
from ray_ckpt.workloads.server.errors import Declined, ServerExited

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.snapshot.launch import Launch
    from ray_ckpt.workloads.server.inside.frontend import Activation, Frontend
    from ray_ckpt.workloads.server.plan import Plan
    from ray_ckpt.workloads.server.progress import Progress

_HUB_ERRORS = (b"LocalEntryNotFoundError", b"OfflineModeIsEnabled", b"GatedRepoError")


class HookedServer(Server):
    kind: str  # the server's name
    versions: str  # those that are known to work
    frontend: Frontend

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self.name = f"{self.kind} {plan.model}"
        self.host, self.port, self.tls = plan.fields["host"], plan.fields["port"], plan.tls
        self._plan, self._progress = plan, progress
        self._wanted_hub = False

    @abstractmethod
    def attach_workers(self, tree: Tree) -> int:
        """Returns how many of the server's ranks are hooked."""

    @abstractmethod
    def hold(self, tree: Tree) -> None:
        """Stop all work, and empty the KV cache."""

    def unhold(self, tree: Tree) -> None:
        """Undo `hold`. It may be called without one."""

    def launch(self) -> Launch:
        return self._plan.launch

    def identity(self) -> dict[str, str]:
        return self._plan.identity

    def initialize(self, tree: Tree) -> None:
        plan, progress = self._plan, self._progress
        for repo in (repo for repo in plan.repos if repo.reachable):
            progress.step(f"Fetching {repo.name}")
            with progress.paused():
                token = plan.withheld["HF_TOKEN"] or None
                hub.download(repo, plan.download_dir, token, progress.on_terminal)
        progress.step(f"Starting {self.kind}")
        obstacle = self._until_done(tree, self.frontend.start, list(map(tree.inside, plan.flags)))
        if not obstacle and self.attach_workers(tree) != plan.ranks:
            obstacle = "its workers were not hooked"
        if obstacle:
            raise Declined(
                f"Snapshots do not work with {self.kind} {plan.identity[self.kind]}: {obstacle}. "
                f"They are known to work with {self.versions}."
            )

    def warmup(self, tree: Tree) -> None:
        self._progress.step("Warming up")
        self._until_done(tree, self.frontend.warm_up, self._plan.warmup)

    def canary(self, tree: Tree) -> str:
        result = tree.main.call(self.frontend.canary, timeout=150)
        return xxhash.xxh3_128_hexdigest(result.encode())

    def quiesce(self, tree: Tree) -> None:
        self._progress.step("Taking a snapshot")
        tree.main.call(self.frontend.wait_until_disconnected)
        self.hold(tree)

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        self.unhold(tree)

    def drain(self, tree: Tree, timeout: float | None) -> int:
        if not (running := tree.main.call(self.frontend.close_gate, timeout, timeout=None)):
            self.hold(tree)
        return running

    def proceed(self, tree: Tree) -> None:
        self.unhold(tree)
        tree.main.call(self.frontend.open_gate)

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self._progress.done()
        if not self.sockets:
            return
        plan = self._plan
        host, bound = self.host or "0.0.0.0", self.sockets[0].getsockname()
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
            sock.close()  # or the port would take connections after the server has closed it

    def output(self, stream: int, data: bytes) -> bool:
        if self.serving is None and any(name in data for name in _HUB_ERRORS):
            self._wanted_hub = True
        return self._progress.write_above(stream, data)

    def _until_done(self, tree: Tree, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call the frontend for as long as it takes. If the server ends meanwhile, say how."""
        try:
            return tree.main.call(function, *args, timeout=None)
        except ConfigError:
            raise
        except CheckpointError as error:
            # A request breaks off a moment before the process that failed is gone.
            status = tree.wait(30 if isinstance(error, EngineDied) else 5)
            if status is None:
                raise
        if self._wanted_hub:
            raise Declined(
                "The model needs more from the hub than the repositories that the flags name. "
                "Once that is in the hub's cache, a snapshot can be taken."
            )
        raise ServerExited(self.kind, status)
