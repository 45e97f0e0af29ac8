"""Keeps the logs of failed restores in a store, beside the snapshots."""

from contextlib import suppress

from ray_ckpt.errors import StoreError
from ray_ckpt.store import layout
from ray_ckpt.store.files import Files

_LOG_BYTES = 1 << 20
_LOGS_PER_KEY = 10


def keep_log(files: Files, key: str, text: str) -> str:
    folder = f"{layout.LOGS}/{layout.checked_key(key)}"
    name = f"{layout.new_id()}.log"
    files.put(f"{folder}/{name}", text.encode(errors="backslashreplace")[-_LOG_BYTES:])
    # Delete the oldest logs, so that a crash loop cannot fill the store.
    with suppress(StoreError):
        for old in sorted(set(files.names(folder)) - {name})[: 1 - _LOGS_PER_KEY]:
            files.delete(f"{folder}/{old}")
    return f"{files.location}/{folder}/{name}"
