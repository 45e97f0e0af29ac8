"""The names of things in a store and in the node cache."""

import os
import time

from ray_ckpt.errors import ConfigError
from ray_ckpt.snapshot.manifest_file import BLOB_NAME, KEY

MANIFEST = "manifest"
PIN = "pin"
UPLOADING = "uploading"  # rewritten now and then, for as long as the writer lives
RETIRED = "retired"  # gc took the manifest away, and waits for running restores
LOCK = "lock"
LOGS = "_logs"
NOTES = "_notes"
LIMBO = "_limbo"  # drafts, and what was deleted while in use

# A writer that has given no sign of life for this long is taken for dead.
ABANDONED_SECONDS = 3600.0


def new_id() -> str:
    return f"{time.strftime('%Y%m%dt%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"


def blob_file(name: str) -> str:
    if not BLOB_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a valid name for a blob")
    return f"{name}.blob"


def checked_key(key: str) -> str:
    if not KEY.fullmatch(key):
        raise ConfigError(f"{key!r} is not a snapshot's key. `ray-ckpt ls` lists them.")
    return key
