"""Computes the addresses of chunks, which are hashes of their bytes, and encrypts chunks.

The address is HMAC-SHA256 of the blob's kind, a zero byte, and the SHA-256 of each 2 MiB of the
chunk. The HMAC key is empty in an unsealed store. In a sealed one it is derived as in sealing.py,
with the salt "chunk addresses".

In a sealed store, a chunk that is not GPU memory is encrypted with AES-256-CTR from counter 0. Its
AES key is HMAC-SHA256 of its address, under the key derived with the salt "chunk contents". So, as
in SIV mode, the address authenticates the chunk, and equal content gives equal ciphertext, which
snapshots can share.
"""

import hashlib
import hmac
from collections.abc import Sequence
from itertools import chain, islice

from ray_ckpt.snapshot.blobs import Part
from ray_ckpt.snapshot.manifest import BlobKind
from ray_ckpt.store.chunks.parts import read, write
from ray_ckpt.threads import in_parallel

_LEAF = 2 << 20  # Each 2 MiB is hashed separately, so that many threads can work on one file.
_STALL_SECONDS = 60


class Addresses:
    def __init__(self, sealing_key: str | None) -> None:
        self.is_keyed = sealing_key is not None
        self._hash_key = self._cipher_key = b""
        if sealing_key is not None:
            from ray_ckpt.store.sealing import derive

            self._hash_key = derive(sealing_key, b"chunk addresses")
            self._cipher_key = derive(sealing_key, b"chunk contents")

    def of(self, kind: BlobKind, parts: Sequence[Part]) -> list[bytes]:
        """Read each part of a local file as one chunk, and return the chunks' addresses."""
        leaves = list(map(_leaves, parts))
        digests = iter(in_parallel(_hash_leaf, chain.from_iterable(leaves), _STALL_SECONDS))
        texts = (b"".join([kind.encode(), b"\0", *islice(digests, len(some))]) for some in leaves)
        return [hmac.digest(self._hash_key, text, "sha256") for text in texts]

    def encrypts(self, kind: BlobKind) -> bool:
        return self.is_keyed and kind != "device"

    def crypt(self, address: bytes, offset: int, data: bytes) -> bytes:
        """Encrypt or decrypt the bytes at `offset` in a chunk. The offset is a multiple of 16."""
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        key = hmac.digest(self._cipher_key, address, "sha256")
        cipher = Cipher(algorithms.AES(key), modes.CTR((offset // 16).to_bytes(16)))
        return cipher.encryptor().update(data)

    def decrypt_in_place(self, address: bytes, part: Part) -> None:
        def decrypt(leaf: Part) -> None:
            fd, offset, _ = leaf
            write(fd, offset, self.crypt(address, offset - part[1], read(leaf)))

        in_parallel(decrypt, _leaves(part), _STALL_SECONDS)


def _hash_leaf(leaf: Part) -> bytes:
    return hashlib.sha256(read(leaf)).digest()


def _leaves(part: Part) -> list[Part]:
    fd, offset, size = part
    return [(fd, offset + at, min(_LEAF, size - at)) for at in range(0, size, _LEAF)]
