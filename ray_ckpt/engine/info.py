"""What a replica knows about its own start."""

from typing import Literal

import msgspec

Origin = Literal["captured", "restored", "cold"]


class CheckpointInfo(msgspec.Struct, frozen=True, kw_only=True):
    origin: Origin
    key: str | None = None
    reason: str | None = None  # why it was not restored
    cause: str | None = None  # the same in one fixed word
    tier: str | None = None  # where the snapshot was read: "ram", "disk" or "store"
    size: int = 0  # of the snapshot, in bytes
    timings: dict[str, float] = {}  # seconds by phase, and the "total"
