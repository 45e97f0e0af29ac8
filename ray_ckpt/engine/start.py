"""What one start of a replica carries from step to step."""

import logging
from typing import Any

from ray_ckpt.engine.info import CheckpointInfo, Origin
from ray_ckpt.engine.tree import Tree
from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import host as gpu_host
from ray_ckpt.settings import Options
from ray_ckpt.snapshot import identity
from ray_ckpt.store.repository import Repository
from ray_ckpt.timing import Phases

log = logging.getLogger("ray_ckpt")


class Start:
    def __init__(self, workload: Workload, options: Options) -> None:
        self.phases = Phases()
        self.workload, self.options, self.mode = workload, options, options.effective_mode
        self.launch = workload.launch()
        self.repository = Repository(options.effective_store, options.storage_options)
        self.identity: dict[str, str] = {}
        self.dependencies: dict[str, str] = {}
        self.key: str | None = None
        self.obstacle: CheckpointError | None = None  # why it is not being restored
        self._warned = False

    def identify(self) -> str:
        options = self.options
        parts = {**self.workload.identity(), **identity.host_facts(), "network": options.network}
        parts |= gpu_host.facts(self.launch.env)
        if options.version is not None:
            parts["version"] = options.version
        if options.stock:
            parts["method"] = "stock"
        self.dependencies = self.fingerprint()
        parts |= self.dependencies
        self.identity, self.key = parts, identity.key_of(parts)
        return self.key

    def fingerprint(self) -> dict[str, str]:
        """What `depends_on` names, as it is now."""
        options = self.options
        if not options.depends_on:
            return {}
        from ray_ckpt.store.dependencies import fingerprint

        return fingerprint(options.depends_on, options.storage_options, options.effective_store)

    def new_tree(self, isolated: bool = True) -> Tree:
        return Tree(
            self.launch,
            isolated=isolated,
            private_network=self.options.network == "private",
            listener=self.workload.output,
        )

    def open_network(self, tree: Tree) -> None:
        if (problem := tree.sandbox.network_problem()) and not self._warned:
            self._warned = True
            name = self.workload.name
            log.warning("%s has a private network with no way out: %s", name, problem)

    def info(self, origin: Origin, **facts: Any) -> CheckpointInfo:
        obstacle = None if origin == "restored" else self.obstacle
        return CheckpointInfo(
            origin=origin,
            key=self.key,
            reason=str(obstacle) if obstacle else None,
            cause=obstacle.cause if obstacle else None,
            timings=self.phases.report(),
            **facts,
        )


def translated(error: Exception, kind: type[CheckpointError]) -> CheckpointError:
    """Any failure of a capture or a restore, as one of our errors."""
    if isinstance(error, CheckpointError):
        return error
    ours = kind(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
