"""What a replica knows about its own start."""

from typing import Literal

import msgspec

from ray_ckpt.timing import describe_phases

Origin = Literal["captured", "restored", "cold"]


class CheckpointInfo(msgspec.Struct, frozen=True, kw_only=True):
    origin: Origin
    key: str | None = None
    reason: str | None = None  # why it was not restored
    cause: str | None = None  # the kind of that reason, as one fixed word
    tier: str | None = None  # where the snapshot was read: "ram", "disk" or "store"
    size: int = 0  # of the snapshot, in bytes
    cold_seconds: float | None = None  # what initialisation and warm-up took at its capture
    timings: dict[str, float] = {}  # seconds by phase, and the "total"

    def describe(self, name: str) -> str:
        """Describe the start in one line, for a log."""
        verb = {"captured": "started and was captured", "cold": "started cold"}
        seconds = self.timings.get("total", 0)
        line = f"{name} {verb.get(self.origin, 'was restored')} in {seconds:.2f} s"
        facts = [f"origin={self.origin}"]
        if self.tier:
            facts += [f"key={(self.key or '')[:12]}", f"tier={self.tier}", f"bytes={self.size}"]
        reason = f": {' '.join(self.reason.split())}" if self.reason else ""
        return f"{line}{reason} [{' '.join([*facts, *describe_phases(self.timings)])}]"
