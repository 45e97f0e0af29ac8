"""File and folder names in a store and in the node cache.

KEY/ID/manifest      written last: without it there is no snapshot
KEY/ID/NAME.blob     a blob that is not stored as chunks
KEY/ID/chunks        the chunk map: which chunks make up the other blobs, and where they are
KEY/ID/pin, used, begun, uploading, retired, lock     the snapshot's state
_chunks/NAME.blob    up to 256 MiB of chunks, or one file that the engine had open or mapped
_chunks/NAME.index   the chunks that NAME.blob contains, written before it
_chunks/NAME.intact  deleted when a reader finds damage, so that the next capture checks the file
_retired/NAME        gc is about to delete this chunk file
_logs/               logs of failed restores

KEY is a lookup key. An ID is the UTC time and 12 random hex digits.
"""

import os
import time

from ray_ckpt.errors import ConfigError
from ray_ckpt.snapshot.manifest_file import BLOB_NAME, KEY

MANIFEST = "manifest"
CHUNK_MAP = "chunks"
PIN = "pin"
USED = "used"  # Contains the Unix time, and is rewritten while a replica uses the snapshot.
BEGUN = "begun"  # Written once when an upload begins. If it is gone, gc has deleted the upload.
UPLOADING = "uploading"  # The uploader rewrites this file regularly, to show that it is alive.
RETIRED = "retired"  # gc has removed the manifest, and keeps the blobs for running restores.
LOCK = "lock"  # The file that folder.py takes its locks on.
# In the node cache: a presigned request that checks for the store's manifest.
HEAD_REQUEST = "head-request"
CHUNK_FILES = "_chunks"
RETIRED_CHUNK_FILES = "_retired"
LOGS = "_logs"
TEMP = "_limbo"  # Contains drafts, and snapshots that were deleted while in use.

SMALLEST_IN_CHUNKS = 1 << 20  # A smaller blob always has a file of its own.
# If less than this share of a new snapshot's file is stored elsewhere already, the file is kept
# whole. That stores a few chunks twice, but copies nothing.
MOST_DUPLICATED = 1 / 16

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
        raise ConfigError(f"{key!r} is not a snapshot's key.", fix="`ray-ckpt ls` lists them.")
    return key
