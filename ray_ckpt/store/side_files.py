"""What a store keeps beside snapshots: the logs of failed restores, and small named notes."""

import hashlib
from contextlib import suppress

from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.store import layout
from ray_ckpt.store.files import Files

_LOG_BYTES = 1 << 20
_LOGS_PER_KEY = 10
_NOTE_BYTES = 4 << 20


def keep_log(files: Files, key: str, text: str) -> str:
    folder = f"{layout.LOGS}/{layout.checked_key(key)}"
    name = f"{layout.new_id()}.log"
    files.put(f"{folder}/{name}", text.encode(errors="backslashreplace")[-_LOG_BYTES:])
    # Delete the oldest logs, so that a crash loop cannot fill the store.
    with suppress(StoreError):
        for old in sorted(set(files.names(folder)) - {name})[: 1 - _LOGS_PER_KEY]:
            files.delete(f"{folder}/{old}")
    return f"{files.location}/{folder}/{name}"


def keep_note(files: Files, sealing_key: str | None, name: str, data: bytes) -> None:
    if sealing_key is None:
        stored = hashlib.sha256(data).digest() + data
    else:
        from ray_ckpt.store import sealing

        stored = sealing.wrap(sealing_key, data, f"note {name}".encode())
    files.put(_note_path(sealing_key, name), stored)


def read_note(files: Files, sealing_key: str | None, name: str) -> bytes:
    stored = files.read(_note_path(sealing_key, name), 0, _NOTE_BYTES)
    if sealing_key is not None:
        from ray_ckpt.store import sealing

        return sealing.unwrap(sealing_key, stored, f"note {name}".encode())
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:
        raise Damaged(f"The note {name} does not match its checksum.")
    return stored[32:]


def _note_path(sealing_key: str | None, name: str) -> str:
    return (
        f"{layout.NOTES}/{layout.checked_key(name)}.{'plain' if sealing_key is None else 'sealed'}"
    )
