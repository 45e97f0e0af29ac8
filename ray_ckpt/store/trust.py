"""Decides whether a store may be used without a sealing key.

A snapshot contains the secrets of the replica that made it, and is restored with root privileges.
So only this user may control an unsealed store, unless the user declares it trusted.
"""

import os

from ray_ckpt.errors import StoreError
from ray_ckpt.node import disk, private, writers
from ray_ckpt.store import layout
from ray_ckpt.store.files import within
from ray_ckpt.store.location import Location

WAYS_OUT = (
    "Set RAY_CKPT_KEY to seal snapshots (`ray-ckpt keygen` makes a key), or set "
    "RAY_CKPT_TRUST_STORE=1 if you trust everyone who can read or write the store."
)


def require_private(location: Location, key: str | None, timeout: float) -> None:
    """Raise StoreError unless only this user controls the store, and the folder of `key` in it."""
    problem: str | None = "it is remote"
    if location.is_local:
        with private.translated(f"the store {location}"):
            problem = within(timeout, location, lambda: _problem_of_folder(location.url, key))
    if problem:
        raise StoreError(
            f"The store {location} is not used, because {problem} and this node has no "
            f"RAY_CKPT_KEY. Whoever can read a snapshot gets the replica's secrets, and whoever "
            f"can write one can become root here.",
            fix=WAYS_OUT,
        )


def _problem_of_folder(root: str, key: str | None) -> str | None:
    """Say why someone else could write the store at `root`, or return None if nobody could."""
    existing = os.path.realpath(root)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    # On such a file system, owners and permissions are only what the server or the mount options
    # claim.
    if disk.is_remote(existing):
        return f"it is on a network or FUSE file system ({disk.kind(existing)})"
    folders = [root, f"{root}/{layout.TEMP}"]
    if key is not None:
        folders.append(f"{root}/{key}")
    problem = next(filter(None, map(writers.other_writer, folders)), None)
    return problem or writers.other_writer_in(f"{root}/{layout.CHUNK_FILES}")
