"""The messages between the owner and the loader. Each is a call that gets no reply."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypedDict

from ray_ckpt.rpc.calls import Fds

if TYPE_CHECKING:
    from ray_ckpt.rpc.failures import Failure


class RegionPlan(TypedDict):
    uuid: str
    sizes: list[int]  # of the allocations
    stored: bytes  # for each chunk 1, or 0 if it is all zeros
    sums: dict[str, bytes]  # the checksums of each blob, in order
    packed: dict[str, bytes]  # for the blobs with packed chunks, as in the manifest


class Orders(ABC):
    """What the owner sends to the loader."""

    @abstractmethod
    def make_context(self, delay: float) -> None:
        """Make the CUDA context before the plan, after `delay` seconds without an order."""

    @abstractmethod
    def plan(self, processes: dict[int, list[RegionPlan]], kernels: dict[str, bytes]) -> None:
        """Allocate these regions. It comes before `load` and `hand_over`."""

    @abstractmethod
    def load(self, blob: str, ranges: list[tuple[int, int, int]], files: Fds) -> None:
        """Each range is an index into `files`, an offset and a size."""

    @abstractmethod
    def hand_over(self, pid: int, when_checked: bool, connection: Fds) -> None:
        """Send a process its memory through this socket, as it is allocated or once it is whole."""

    @abstractmethod
    def finish(self) -> None:
        """Release the loader's handles to a finished job's memory. Another plan may follow."""

    @abstractmethod
    def pause(self, paused: bool) -> None: ...


class Reports(ABC):
    """What the loader sends to the owner."""

    @abstractmethod
    def on_allocated(self) -> None: ...

    @abstractmethod
    def on_read(self, blob: str) -> None: ...

    @abstractmethod
    def on_checked(self, seconds: dict[str, float]) -> None:
        """All memory is filled and matches its checksums. `seconds` are by phase."""

    @abstractmethod
    def on_error(self, failure: "Failure") -> None: ...
