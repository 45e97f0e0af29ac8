"""What the steps remember about a process. It is saved with the process, so a copy has it too."""

from collections.abc import Sequence
from typing import TypedDict

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.layout import Run


class Scan(TypedDict):
    """The allocations on one GPU."""

    ordinal: int
    allocations: list[Run]
    stored: bytes  # for each chunk 1, or 0 if it is all zeros
    sums: bytes  # for each chunk
    stack_size: int


class _State:
    """It has only what `marshal` can write, since a helper stores it in the process."""

    def __init__(self) -> None:
        self.stage = driver.RUNNING  # how far the driver's checkpoint calls have got
        self.kernels: dict[str, bytes] = {}
        self.fingerprint_key = b""
        self.closed_inherited = False
        self.uuids: Sequence[str] = ()  # as the driver reported them at capture
        self.current: Sequence[str] = ()  # where the last restore put them
        self.regions: Sequence[Scan] = ()  # those of the latest inspection
        self.is_cache = False  # whether that was `inspect_cache`
        # The allocations that have lost their memory, by `is_cache` and ordinal.
        self.unmapped: dict[tuple[bool, int], list[Run]] = {}
        self.stack_limits: dict[int, int] = {}  # by ordinal, as they were before the unmapping
        self.has_loaders_memory = False  # from `restore` until `resume`


state = _State()
