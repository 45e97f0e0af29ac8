"""Snapshots of plain bytes, for tests of the store that need no process."""

import os
import time
from contextlib import closing

import msgspec

from ray_ckpt.errors import Damaged
from ray_ckpt.native import bulk
from ray_ckpt.snapshot.checksums import checksums_of
from ray_ckpt.snapshot.manifest import Blob, Manifest

KEY = "0123456789abcdef0123456789abcdef"
SECRET = "a key for tests, of some length"
MIB = 1 << 20
CHUNK = 256 << 10


def contents(size=3000):
    """Blobs by name. The name begins with the kind."""
    return {"image": os.urandom(size), "pages-0": os.urandom(size), "device-0": os.urandom(size)}


def finished(repository, blobs, key=KEY, **fields):
    """A finished draft, and its snapshot."""
    draft = repository.draft(key, sum(map(len, blobs.values())))
    described = []
    for name, data in blobs.items():
        with open(draft.create(name), "wb") as file:
            file.write(data)
            file.flush()
            sums = bulk.checksum_file(file.fileno(), 0, len(data), CHUNK)
        described.append(Blob(name, name.partition("-")[0], len(data), CHUNK, sums))
    fields = {
        "name": "Model",
        "model_id": "0123456789ab",
        "created": time.time(),
        "identity": {"class": "digest-of-the-class"},
        "inputs_digest": "same",
        "facts": {"processes": 1},
        "state": msgspec.Raw(b"\x00opaque state"),
        **fields,
    }
    return draft, draft.finish(Manifest(key=key, id=draft.id, blobs=tuple(described), **fields))


def publish(repository, blobs, key=KEY, **fields):
    draft, snapshot = finished(repository, blobs, key, **fields)
    snapshot.close()
    draft.publish().wait()
    return snapshot.manifest


def read(snapshot):
    """Every blob, checked as a restore checks it."""
    found = {}
    for blob, extents in snapshot.fetch_extents(snapshot.manifest.blobs):
        with closing(extents):
            if checksums_of(blob, extents) != blob.checksums:
                raise Damaged(f"{blob.name} does not match its checksums")
            parts = (os.pread(extents.fds[index], size, at) for index, at, size in extents.ranges)
            found[blob.name] = b"".join(parts)
    return found


def restore(repository, key=KEY):
    """The first candidate's tier and blobs."""
    with closing(next(repository.candidates(key))) as snapshot:
        return snapshot.tier, read(snapshot)


def ids(repository, key=KEY):
    found = []
    for snapshot in repository.candidates(key):
        found.append(snapshot.manifest.id)
        snapshot.close()
    return found


def flipped(data, at=None):
    at = len(data) // 2 if at is None else at
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def same_checksum(data):
    """Other bytes with the same checksum: swap two words, and correct for their positions."""
    step = 0x9E3779B97F4A7C15
    first, second = (int.from_bytes(data[at : at + 8], "little") for at in (0, 8))
    words = ((second + step) % 2**64, (first - step) % 2**64)
    return b"".join(word.to_bytes(8, "little") for word in words) + data[16:]
