"""How an attempt to start a replica can end, other than with a `Replica` that serves.

An attempt is a restore, a capture or a cold start. It only reports its outcome. The loop in
startup.py decides what is tried next.
"""

from typing import NamedTuple

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu.preloads import AllocatorUse
from ray_ckpt.snapshot.manifest import Manifest


class RestoreAgain(NamedTuple):
    """The restore was stopped by something that a second attempt avoids.

    The snapshot turned out to be outdated after its restore had begun, or CRIU began before a file
    that it needs was put back, or the driver refused the list that says which new GPU replaces
    each old one (see gpu/devices.py), or a thread read a variable before it had its new value.
    """

    reason: CheckpointError


class SnapshotFailed(NamedTuple):
    """One snapshot failed to restore. Another one with the same lookup key may still work."""

    reason: CheckpointError
    manifest: Manifest
    avoided: tuple[Manifest, ...]  # see NotRestored


class NotRestored(NamedTuple):
    """No restore is left to try: no snapshot is usable, or the store or this node prevents it."""

    reason: CheckpointError
    # Snapshots whose inputs are unchanged, but that were passed over as they failed here recently.
    avoided: tuple[Manifest, ...] = ()


class LookAgain(NamedTuple):
    """Another replica may have captured the snapshot since the lookup; see `wait_to_capture`."""


class NeedsSecondRun(NamedTuple):
    """The engine must be initialised again, to see whether a random seed differs; see seeds.py."""

    seeds: set[int]  # those of the first initialisation


class NeedsColdStart(NamedTuple):
    """A new engine must start cold. Its fields leave out what has just failed to work."""

    reason: CheckpointError
    with_sandbox: bool = True
    allocator_use: AllocatorUse = AllocatorUse.ALL  # at most
