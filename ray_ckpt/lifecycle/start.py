"""The facts that all the attempts of one start share, and the steps that they have in common."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gpu import devices
from ray_ckpt.inputs.key import identity
from ray_ckpt.lifecycle.info import CheckpointInfo, Origin
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.settings import Options
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.store.repository import Repository, Snapshot
from ray_ckpt.threads import Group
from ray_ckpt.timing import Phases

log = logging.getLogger("ray_ckpt")

# How long a node keeps the note of a failure. That is long enough to spare a burst of starts the
# same failure, and short enough that a repair is soon noticed.
RETRY_SECONDS = 600


class Start:
    """One start of one replica, which may take several attempts."""

    def __init__(self, workload: Workload, options: Options) -> None:
        self.phases = Phases()
        self.workload = workload
        self.options = options
        self.mode = options.effective_mode
        self.repository = Repository(options.effective_store, options.storage_options)
        self.launch = self._new_launch()
        # `identify` sets the next four.
        self.key: str | None = None  # the lookup key
        self.identity: dict[str, str] = {}  # the named parts from which the key is made
        self.dependencies: dict[str, str] = {}  # those of the parts that come from `depends_on`
        self.gpus: list[str] = []  # the UUIDs of the visible GPUs
        # Why the replica was not restored. It is only reported, by `info`; no decision reads it.
        self.reason: CheckpointError | None = None
        self._has_warned_of_network = False

    def _new_launch(self) -> Launch:
        store = self.repository.location
        ours = settings.cache_dir(), settings.ram_cache_dir(), store.url if store.is_local else None
        return msgspec.structs.replace(
            self.workload.launch(),
            ignore=self.options.ignore,
            own_folders=tuple(filter(None, ours)),
        )

    def give_up_snapshots(self) -> None:
        """Let the workload turn on again whatever it has turned off to allow a snapshot."""
        self.workload.run_at_full_speed()
        self.launch = self._new_launch()

    def identify(self) -> str:
        """Compute and return the lookup key."""
        options = self.options
        # The driver takes tens of milliseconds to list the GPUs, so ask it on another thread.
        found: list[devices.Devices | None] = []
        asking = Group("ray-ckpt-gpus")
        asking.spawn(lambda: found.append(devices.find(self.launch.env)))
        parts = {**self.workload.identity(), **identity.host_facts(), "network": options.network}
        asking.join()
        if gpus := found[0]:
            parts |= gpus.facts()
            self.gpus = gpus.uuids
        if options.version is not None:
            parts["version"] = options.version
        if options.ignore:
            parts["ignore"] = ", ".join(map(repr, options.ignore))
        self.dependencies = self.fingerprint()
        parts |= self.dependencies
        self.identity = parts
        self.key = identity.key_of(parts)
        return self.key

    def fingerprint(self) -> dict[str, str]:
        """Return a digest of the present content of each path or URL in `depends_on`."""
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
        """Return an empty tree in a sandbox. Raises Unsupported if this node cannot make one."""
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
        """Wait until a private network can reach the outside, and warn once if it cannot."""
        if (problem := tree.sandbox.network_problem()) and not self._has_warned_of_network:
            self._has_warned_of_network = True
            name = self.workload.name
            log.warning("%s has a private network that cannot reach the outside: %s", name, problem)

    def describe(self, error: Exception) -> str:
        """Return an error's message, with its advice worded for the front end in use."""
        if isinstance(error, CheckpointError):
            error.front_end = self.options.front_end
        return str(error)

    def if_hooks(self, text: str, otherwise: str) -> str:
        """Choose between words that name a hook, and words for a front end that has none."""
        return text if self.options.front_end.has_hooks else otherwise

    def info(self, origin: Origin, snapshot: Snapshot | None = None) -> CheckpointInfo:
        reason = None if origin == "restored" else self.reason
        cold_ms = snapshot.manifest.facts.get("cold_start_ms") if snapshot else None
        return CheckpointInfo(
            origin=origin,
            key=self.key,
            reason=self.describe(reason) if reason else None,
            cause=reason.cause if reason else None,
            timings=self.phases.report(),
            tier=snapshot.tier if snapshot else None,
            size=snapshot.manifest.size if snapshot else 0,
            cold_seconds=cold_ms / 1000 if isinstance(cold_ms, int) else None,
        )


@contextmanager
def errors_worded_for(front_end: FrontEnd) -> Iterator[None]:
    """Make an error that leaves the block give its advice in the words of this front end."""
    try:
        yield
    except CheckpointError as error:
        error.front_end = front_end
        raise


def translated(error: Exception, kind: type[CheckpointError]) -> CheckpointError:
    """Return `error` if it is one of ours. Otherwise wrap it in an error of this `kind`."""
    if isinstance(error, CheckpointError):
        return error
    ours = kind(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
