"""What the lifecycle needs to know about the program that it snapshots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.info import CheckpointInfo
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.snapshot.launch import Launch
    from ray_ckpt.store.location import Location


class Workload(ABC):
    """How the owner starts, warms up and checks one kind of engine, such as a class or a server.

    Each attempt to start has a new Tree of processes, so one object may be given several trees,
    one after the other. Its methods are called in these orders:

    cold:     initialize, warmup, activate
    capture:  initialize, warmup, canary twice, quiesce; then a copy is restored
    restore:  resume, canary, activate
    A capture that fails after `quiesce` goes on with `resume`, `canary` and `activate` on the
    original, or with a cold start if that canary's result differs.
    """

    name: str
    application = ""  # the name of its Ray Serve application, if it has one
    can_suspend = False  # whether it may sleep. If so, a cold start gets the allocator library
    # Whether its processes may map each other's GPU memory, as the ranks of a server do by default.
    # In a cold start, the allocator library then leaves such memory to the CUDA runtime.
    shares_gpu_memory = False
    # Whether it has turned off something fast to allow a snapshot. It never serves like that
    # without one: see `run_at_full_speed`.
    is_slowed_for_snapshots = False

    @abstractmethod
    def launch(self) -> Launch:
        """The command of a cold start. Restores call this too, so it must be quick."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Named parts of the lookup key, without secrets. Raise NotCapturable to start cold."""

    @abstractmethod
    def initialize(self, tree: Tree) -> None:
        """Wait until the new process is ready. An error here is the user's, and reaches them."""

    @abstractmethod
    def warmup(self, tree: Tree) -> None:
        """Do what the first request would otherwise pay for. Errors reach the user."""

    @abstractmethod
    def canary(self, tree: Tree) -> str:
        """A digest of some real work, equal before capture and after every restore."""

    @abstractmethod
    def quiesce(self, tree: Tree) -> None:
        """Stop all use of the GPU, and close every connection to the owner, at both ends."""

    @abstractmethod
    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        """Undo `quiesce`, in a restored copy or in the original. `info` is not final yet."""

    @abstractmethod
    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        """Begin to serve from this tree."""

    def use_host_network(self) -> None:  # noqa: B027
        """Called before a cold start that has no private network, to give up reserved ports."""

    def run_at_full_speed(self) -> None:  # noqa: B027
        """Undo `is_slowed_for_snapshots`. Called before a cold start, which calls `launch` anew."""

    def wait_to_capture(self, key: str, store: Location) -> bool:
        """Called before a capture, to wait while another replica captures the same snapshot.

        Return True, at most once, to have the snapshot looked up again.
        """
        return False

    def sources(self) -> list[str]:
        """Name the data sources that the owner called for the engine, such as other deployments.

        Their answers are not recorded as inputs, so a capture then needs `version` or `depends_on`.
        """
        return []

    def output(self, stream: int, data: bytes) -> bool:
        """Gets the engine's stdout (1) and stderr (2). If it returns False, the owner prints it."""
        return False
