"""The interface between a pool and the engines or servers in it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol, TypeVar

from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.lifecycle.info import CheckpointInfo


class Member(ABC):
    """A model from one start to its stop. The pool makes one blocking call to it at a time."""

    # Counts the changes that a new start would lack, such as replaced weights. Update it only
    # while you have a `Lease` on the model.
    changes = 0

    @abstractmethod
    def start(self, env: Mapping[str, str]) -> CheckpointInfo:
        """`env` has the variables that select its GPUs. `stop` is called even if this fails."""

    @abstractmethod
    def sleep(self, plan: SleepPlan) -> None: ...

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def sizes(self) -> Sizes:
        """Its own report of its memory. The pool asks after each start, sleep and wake."""

    @abstractmethod
    def stop(self) -> None:
        """End it, and return once its memory is free."""

    @abstractmethod
    def why_ended(self) -> str | None:
        """Say how it ended, or return None if it runs. Each request asks, so it must not block."""

    @abstractmethod
    def pids(self) -> list[int]:
        """Its processes. Their descendants need not be listed."""

    def progress(self) -> str | None:
        """Say how far the download or upload of its snapshot is, if any. It must not block."""
        return None

    def interrupt(self) -> None:  # noqa: B027
        """Called from another thread, to make a `start` that is under way fail soon."""


M = TypeVar("M", bound=Member)
M_co = TypeVar("M_co", bound=Member, covariant=True)


class Recipe(Protocol[M_co]):
    """Makes members. Replacing a recipe by an equal one leaves its model running."""

    @property
    def gpus(self) -> int: ...

    def make(self) -> M_co: ...
