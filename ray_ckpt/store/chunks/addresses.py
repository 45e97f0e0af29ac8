"""Computes the addresses of chunks, which are hashes of their bytes.

The address is HMAC-SHA256 of the blob's kind, a zero byte, and the SHA-256 of each 2 MiB of the
chunk. The HMAC key is empty in an unsealed store. In a sealed one it is derived as in ciphers.py,
with the salt "chunk addresses 3".
"""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from ray_ckpt.snapshot.blobs import Part
from ray_ckpt.snapshot.manifest import BlobKind
from ray_ckpt.store.chunks.parts import STALL_SECONDS, read
from ray_ckpt.threads import in_parallel

_LEAF = 2 << 20  # Each 2 MiB is hashed separately, so that many threads can work on one file.


class Addresses:
    def __init__(self, sealing_key: str | None, salt: bytes = b"chunk addresses 3") -> None:
        self._hash_key = b""
        if sealing_key is not None:
            from ray_ckpt.store.ciphers import derive

            self._hash_key = derive(sealing_key, salt)

    def of(self, kind: BlobKind, parts: Sequence[Part]) -> list[bytes]:
        """Read each part of a local file as one chunk, and return the chunks' addresses."""
        leaves = list(map(_leaves, parts))
        digests = iter(in_parallel(_hash_leaf, chain.from_iterable(leaves), STALL_SECONDS))
        return [self._address(kind, islice(digests, len(some))) for some in leaves]

    def of_bytes(self, kind: BlobKind, data: bytes) -> bytes:
        """The address of a chunk of at most 2 MiB."""
        return self._address(kind, [hashlib.sha256(data).digest()])

    def _address(self, kind: BlobKind, digests: Iterable[bytes]) -> bytes:
        return hmac.digest(self._hash_key, b"".join([kind.encode(), b"\0", *digests]), "sha256")


def _hash_leaf(leaf: Part) -> bytes:
    return hashlib.sha256(read(leaf)).digest()


def _leaves(part: Part) -> list[Part]:
    fd, offset, size = part
    return [(fd, offset + at, min(_LEAF, size - at)) for at in range(0, size, _LEAF)]
