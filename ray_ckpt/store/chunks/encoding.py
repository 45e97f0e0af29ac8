"""The form that chunks have in a remote or sealed store: compressed, and encrypted if sealed.

Such a store keeps every blob of 1 MiB or more as chunks of at most 2 MiB. A chunk's *payload* is
one Zstandard frame if that is smaller than the chunk, and otherwise the chunk itself. GPU memory
is packed already, and is not compressed again. A chunk's address is computed from its payload.

An unsealed store contains the payload. A sealed store contains it encrypted with AES-256-GCM, and
then the 16-byte tag. The AES key is HMAC-SHA256 of the address, under the key that ciphers.py
derives with the salt "chunk contents 3". One AES key thus encrypts only one payload, so the nonce
can be twelve zero bytes. Equal chunks give equal ciphertext, which snapshots can share.
"""

import hmac
import threading
from collections.abc import Iterable
from typing import NamedTuple

import zstandard

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.chunks import CHUNK

_TAG = 16
_NONCE = bytes(12)
_LEVEL = 3  # Higher levels save a few percent more of a process's memory, at a third of the speed.
# A chunk that compression would leave larger than this share stays as it is. Weights shrink about
# that much, and are downloaded faster than they would be decompressed.
_WORTHWHILE = 0.75


class EncodedChunk(NamedTuple):
    blob_name: str
    address: bytes
    stored_size: int
    decoded_size: int


class _Workspace(threading.local):
    """What each thread reuses from one chunk to the next."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()
        self.buffer = memoryview(bytearray(CHUNK + _TAG))  # update_into needs a spare AES block.


class Codec:
    """Encodes and decodes chunks. Any number of threads may use it at once."""

    def __init__(self, sealing_key: str | None) -> None:
        self._workspace = _Workspace()
        self._key = None
        self.overhead = 0  # How much larger a stored chunk is than its payload.
        if sealing_key is not None:
            from ray_ckpt.store.ciphers import derive

            self._key = derive(sealing_key, b"chunk contents 3")
            self.overhead = _TAG

    def compress(self, data: bytes) -> bytes | None:
        """Return the chunk's Zstandard frame, or None if the chunk is to stay as it is."""
        frame = self._workspace.compressor.compress(data)
        return frame if len(frame) <= _WORTHWHILE * len(data) else None

    def encrypt(self, address: bytes, payload: bytes) -> bytes:
        if self._key is None:
            return payload
        from ray_ckpt.store.ciphers import aes_gcm

        cipher = aes_gcm(hmac.digest(self._key, address, "sha256"), _NONCE).encryptor()
        return cipher.update(payload) + cipher.finalize() + cipher.tag

    def decode(
        self, chunk: EncodedChunk, stored: Iterable[memoryview]
    ) -> Iterable[bytes | memoryview]:
        """Turn a stored chunk, which arrives in pieces, into its bytes of the blob.

        The result is valid until this thread's next call.
        """
        blob = chunk.blob_name
        size = chunk.decoded_size
        payload_size = chunk.stored_size - self.overhead
        if not 0 < payload_size <= size:
            raise Damaged(f"A chunk of the blob {blob} has an impossible size.")
        if self._key is not None:
            key = hmac.digest(self._key, chunk.address, "sha256")
            payload = self._decrypt(blob, key, payload_size, stored)
        elif payload_size == size:
            return stored
        else:
            payload = memoryview(b"".join(map(bytes, stored)))
        return [payload if payload_size == size else self._decompress(blob, payload, size)]

    def _decrypt(
        self, blob: str, key: bytes, size: int, stored: Iterable[memoryview]
    ) -> memoryview:
        """Decrypt each piece as it arrives, while it is still in the CPU's cache."""
        from ray_ckpt.store.ciphers import aes_gcm, require_tag

        cipher = aes_gcm(key, _NONCE).decryptor()
        buffer = self._workspace.buffer
        done = 0
        tag = b""
        for piece in stored:
            encrypted = piece[: size - done]
            done += cipher.update_into(encrypted, buffer[done:])
            tag += piece[len(encrypted) :]
        require_tag(cipher, tag, blob)
        return buffer[:size]

    def _decompress(self, blob: str, frame: memoryview, size: int) -> bytes:
        try:
            # The frame states how much memory it needs, so check that first.
            if zstandard.frame_content_size(frame) == size:
                return self._workspace.decompressor.decompress(frame)
        except zstandard.ZstdError:
            pass
        raise Damaged(f"A chunk of the blob {blob} cannot be decompressed.")
