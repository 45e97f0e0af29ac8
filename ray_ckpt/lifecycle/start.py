"""What one start of a replica carries from step to step."""

import logging

import msgspec

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import devices
from ray_ckpt.inputs.key import identity
from ray_ckpt.lifecycle.info import CheckpointInfo, Origin
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.settings import Options
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store.repository import Repository, Snapshot
from ray_ckpt.timing import Phases

log = logging.getLogger("ray_ckpt")

# How long a failure is remembered: enough for a burst of starts, and a repair is soon noticed.
RETRY_SECONDS = 600


class Start:
    def __init__(self, workload: Workload, options: Options) -> None:
        self.phases = Phases()
        self.workload, self.options, self.mode = workload, options, options.effective_mode
        self.repository = Repository(options.effective_store, options.storage_options)
        store = self.repository.location
        ours = settings.cache_dir(), settings.ram_cache_dir(), store.url if store.is_local else None
        self.launch = msgspec.structs.replace(
            workload.launch(), ignore=options.ignore, own_folders=tuple(filter(None, ours))
        )
        self.identity: dict[str, str] = {}
        self.dependencies: dict[str, str] = {}
        self.key: str | None = None
        self.gpus: list[str] = []  # their UUIDs
        self.reason: CheckpointError | None = None  # why it is not being restored
        # By id: the snapshots that failed to restore here lately, and those that did in this start.
        self.failed: dict[str, Manifest] = {}
        self.attempted: dict[str, Manifest] = {}
        self._warned = False

    def identify(self) -> str:
        options = self.options
        parts = {**self.workload.identity(), **identity.host_facts(), "network": options.network}
        if gpus := devices.find(self.launch.env):
            parts |= gpus.facts()
            self.gpus = gpus.uuids
        if options.version is not None:
            parts["version"] = options.version
        if options.ignore:
            parts["ignore"] = ", ".join(map(repr, options.ignore))
        self.dependencies = self.fingerprint()
        parts |= self.dependencies
        self.identity, self.key = parts, identity.key_of(parts)
        return self.key

    def fingerprint(self) -> dict[str, str]:
        """What `depends_on` names, as it is now."""
        options = self.options
        if not options.depends_on:
            return {}
        from ray_ckpt.inputs.key.dependencies import fingerprint

        return fingerprint(options.depends_on, options.storage_options, options.effective_store)

    def new_tree(self, isolated: bool = True) -> Tree:
        return Tree(
            self.launch,
            isolated=isolated,
            private_network=self.options.network == "private",
            listener=self.workload.output,
        )

    def ready_tree(self) -> Tree:
        """An isolated tree whose sandbox is set up. Raises Unsupported if there can be none."""
        tree = self.new_tree()
        try:
            tree.sandbox.wait_until_ready()
        except BaseException:
            tree.close()
            raise
        return tree

    def initialize(self, tree: Tree) -> None:
        with self.phases("init"):
            self.workload.initialize(tree)
        with self.phases("warmup"):
            self.workload.warmup(tree)

    def cold_start_ms(self) -> int:
        seconds = self.phases.report()
        return round(1000 * (seconds["init"] + seconds["warmup"]))

    def open_network(self, tree: Tree) -> None:
        if (problem := tree.sandbox.network_problem()) and not self._warned:
            self._warned = True
            name = self.workload.name
            log.warning("%s has a private network that cannot reach the outside: %s", name, problem)

    def info(self, origin: Origin, snapshot: Snapshot | None = None) -> CheckpointInfo:
        reason = None if origin == "restored" else self.reason
        cold_ms = snapshot.manifest.facts.get("cold_start_ms") if snapshot else None
        return CheckpointInfo(
            origin=origin,
            key=self.key,
            reason=str(reason) if reason else None,
            cause=reason.cause if reason else None,
            timings=self.phases.report(),
            tier=snapshot.tier if snapshot else None,
            size=snapshot.manifest.size if snapshot else 0,
            cold_seconds=cold_ms / 1000 if isinstance(cold_ms, int) else None,
        )


def translated(error: Exception, kind: type[CheckpointError]) -> CheckpointError:
    """Any failure of a capture or a restore, as one of our errors."""
    if isinstance(error, CheckpointError):
        return error
    ours = kind(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
