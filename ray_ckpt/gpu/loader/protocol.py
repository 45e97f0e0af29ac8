"""The loader's plan, and its reports to the owner. No message in either direction gets a reply.

The owner's orders are the methods of LoaderProcess, in main.py.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from ray_ckpt.rpc.failures import Failure


class RegionPlan(TypedDict):
    uuid: str
    sizes: list[int]  # of the allocations
    stored: bytes  # for each chunk 1, or 0 if it is all zeros
    sums: dict[str, bytes]  # the checksums of each blob, in order
    packed: dict[str, bytes]  # for the blobs with packed chunks, as in the manifest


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
