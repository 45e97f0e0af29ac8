"""How an attempt to start a replica can end, other than with a `Replica` that serves.

An attempt is a restore, a capture or a cold start. It only reports its outcome. The loop in
startup.py decides what is tried next.
"""

from typing import NamedTuple

from ray_ckpt.errors import CheckpointError
from ray_ckpt.snapshot.manifest import Manifest


class RestoreAgain(NamedTuple):
    """The restore was stopped by something that a second attempt avoids.

    Either the snapshot turned out to be outdated after its restore had begun, or the driver
    refused the GPU pairs (see gpu/devices.py).
    """

    reason: CheckpointError


class SnapshotFailed(NamedTuple):
    """One snapshot failed to restore. Another one with the same lookup key may still work."""

    reason: CheckpointError
    manifest: Manifest
    avoided: tuple[Manifest, ...]  # see NotRestored


class NotRestored(NamedTuple):
    """There is nothing more to try: no snapshot fits, or the store or this node is the obstacle."""

    reason: CheckpointError
    # The snapshots that fit, but that the lookup passed over because they failed here recently.
    avoided: tuple[Manifest, ...] = ()


class NeedsSecondRun(NamedTuple):
    """A generator has a computed seed. Only a second initialisation shows whether it is random."""

    seeds: set[int]  # those of the first initialisation


class NeedsColdStart(NamedTuple):
    """A new engine must start cold. The flags leave out what has just proved not to work."""

    reason: CheckpointError
    with_sandbox: bool = True
    with_allocator: bool = True
