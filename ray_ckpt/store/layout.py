"""File and folder names in a store and in the node cache.

KEY/ID/manifest      written last: without it there is no snapshot
KEY/ID/NAME.blob     the process image and memory pages
KEY/ID/chunks        the chunk map
KEY/ID/pin, used, uploading, retired, lock     the snapshot's state
_chunks/NAME.blob    up to 256 MiB of GPU chunks, or one held file
_chunks/NAME.index   its own chunk map, written first
_chunks/NAME.intact  absent once a reader has met damage: the next capture compares the file
_retired/NAME        gc is about to delete this chunk file
_logs/  _notes/      logs of failed restores; small data that speeds up a start

An ID is the UTC time and 12 random hex digits.
"""

import os
import time

from ray_ckpt.errors import ConfigError
from ray_ckpt.snapshot.manifest_file import BLOB_NAME, KEY

MANIFEST = "manifest"
CHUNK_MAP = "chunks"
PIN = "pin"
USED = "used"  # the Unix time, rewritten while a replica uses the snapshot
UPLOADING = "uploading"  # the uploader's heartbeat, rewritten periodically
RETIRED = "retired"  # gc removed the manifest; the blobs stay for running restores
LOCK = "lock"  # in a folder store, readers lock its first byte
HEAD_REQUEST = "head-request"  # in the node cache: a presigned request for the store's manifest
CHUNK_FILES = "_chunks"
RETIRED_CHUNK_FILES = "_retired"
LOGS = "_logs"
NOTES = "_notes"
TEMP = "_limbo"  # drafts, and snapshots deleted while in use

# A writer with no heartbeat for this long is considered dead.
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
