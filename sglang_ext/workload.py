"""An SGLang server, as the lifecycle sees it."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied
from sglang_ext import hub
from sglang_ext.errors import Declined, ServerExited

if TYPE_CHECKING:
    from ray_ckpt.engine.info import CheckpointInfo
    from ray_ckpt.engine.tree import Tree
    from ray_ckpt.snapshot.launch import Launch
    from sglang_ext.plan import Plan
    from sglang_ext.progress import Progress

_FRONTEND, _BARRIER = "sglang_ext.inside.frontend", "sglang_ext.inside.barrier"
_HUB_ERRORS = (b"LocalEntryNotFoundError", b"OfflineModeIsEnabled", b"GatedRepoError")


class Server(Workload):
    def __init__(self, plan: Plan, sockets: list[socket.socket], progress: Progress) -> None:
        """`sockets` are bound and not yet listening. Without any, the server never serves."""
        self.name = f"SGLang {plan.model}"
        self.serving: Tree | None = None
        self._plan, self._sockets, self._progress = plan, sockets, progress
        self._wanted_hub = False

    def launch(self) -> Launch:
        return self._plan.launch

    def identity(self) -> dict[str, str]:
        return self._plan.identity

    def initialize(self, tree: Tree) -> None:
        for repo in (repo for repo in self._plan.repos if repo.reachable):
            self._progress.step(f"Fetching {repo.name}")
            with self._progress.paused():
                hub.download(repo, self._plan.download_dir, self._progress.on_terminal)
        self._progress.step("Starting SGLang")
        obstacle = self._until_done(tree, "start", list(map(tree.inside, self._plan.flags)))
        if not obstacle and sum(self._everywhere(tree, "attached")) != self._plan.ranks:
            obstacle = "its schedulers were not hooked"
        if obstacle:
            raise Declined(
                f"Snapshots do not work with SGLang {self._plan.identity['SGLang']}: {obstacle}. "
                "They are known to work with 0.5.17 and 1.0.1."
            )

    def warmup(self, tree: Tree) -> None:
        self._progress.step("Warming up")
        self._until_done(tree, "warm_up", self._plan.warmup)

    def canary(self, tree: Tree) -> str:
        result = tree.main.call(f"{_FRONTEND}:canary", timeout=150)
        return xxhash.xxh3_128_hexdigest(result.encode())

    def quiesce(self, tree: Tree) -> None:
        self._progress.step("Taking a snapshot")
        self._everywhere(tree, "prepare")
        try:
            tree.main.call(f"{_FRONTEND}:hold")
            self._everywhere(tree, "wait_held")
        except CheckpointError:
            self._everywhere(tree, "release")
            raise

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        self._everywhere(tree, "release")

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self._progress.done()
        if not self._sockets:
            return
        plan = self._plan
        host, port = plan.fields["host"], self._sockets[0].getsockname()[1]
        address = f"[{host}]" if ":" in host else host
        launch = {
            "fields": {**plan.fields, "port": port},
            "url": f"{'https' if plan.tls else 'http'}://{address}:{port}",
            "tls": plan.tls,
            "env": plan.withheld,
            "flags": plan.shown_flags,
            "snapshot": msgspec.to_builtins(info),
        }
        self.serving = tree  # from the first request on, a signal must drain
        try:
            tree.main.call(f"{_FRONTEND}:activate", launch, fds=[s.fileno() for s in self._sockets])
        except BaseException:
            self.serving = None
            raise
        for sock in self._sockets:
            sock.close()  # or the port would take connections after SGLang has closed it

    def output(self, stream: int, data: bytes) -> bool:
        if self.serving is None and any(name in data for name in _HUB_ERRORS):
            self._wanted_hub = True
        return self._progress.write_above(stream, data)

    def _until_done(self, tree: Tree, function: str, argument: Any) -> Any:
        """Call the frontend for as long as it takes. If SGLang ends meanwhile, say how."""
        try:
            return tree.main.call(f"{_FRONTEND}:{function}", argument, timeout=None)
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
        raise ServerExited(status)

    @staticmethod
    def _everywhere(tree: Tree, function: str) -> list[Any]:
        return [peer.call(f"{_BARRIER}:{function}", timeout=150) for peer in tree.peers()]
