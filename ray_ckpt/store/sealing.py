"""Authentication and encryption under RAY_CKPT_KEY, with AES-256-GCM.

A sealed manifest file has two parts. The public part has just enough to list and delete the
snapshot without the sealing key. The opaque part is a random 32-byte salt, then one encrypted
message and its tag.

- The AES key is HKDF-SHA256 of RAY_CKPT_KEY, with that salt and the info "ray-ckpt 1". Each
  snapshot thus has its own AES key, so a position in the snapshot is a safe nonce.
- The message is the unsealed manifest file, then a 16-byte tag for each 1 MiB piece of each blob
  that has a file of its own. Its nonce is twelve 0xff bytes, and the public part is its
  associated data.
- A piece's nonce is the blob's index (4 bytes) and the piece's (8), big-endian. Every piece
  is encrypted. Only in formats 1 and 2, GPU memory is stored as it is, and is associated data.

The other blobs are stored as chunks, which are encrypted one by one: see chunks/encoding.py.
"""

import os
import struct
from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ray_ckpt.errors import Damaged, Unsupported
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store.ciphers import aes_gcm, derive, require_tag
from ray_ckpt.store.pieces import PIECE

_SALT = 32
_TAG = 16
# The blob's index in the manifest, and the piece's index in the blob.
_NONCE = struct.Struct(">IQ")
_MESSAGE_NONCE = b"\xff" * _NONCE.size


def wrap(sealing_key: str, data: bytes, context: bytes, salt: bytes | None = None) -> bytes:
    """Encrypt `data`. `context` is authenticated but not stored, and `unwrap` needs the same."""
    salt = salt or os.urandom(_SALT)
    return salt + AESGCM(derive(sealing_key, salt)).encrypt(_MESSAGE_NONCE, data, context)


def unwrap(sealing_key: str, data: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(derive(sealing_key, data[:_SALT])).decrypt(
            _MESSAGE_NONCE, data[_SALT:], context
        )
    except InvalidTag:
        raise Unsupported("it was sealed with another RAY_CKPT_KEY, or altered since") from None


class Seal:
    """One snapshot's AES key, and the authentication tags of its blobs' pieces."""

    def __init__(self, sealing_key: str, manifest: Manifest, salt: bytes | None = None) -> None:
        self._sealing_key = sealing_key
        self._manifest = manifest
        self._salt = salt or os.urandom(_SALT)
        self._key = derive(sealing_key, self._salt)
        self._positions: dict[str, tuple[int, int]] = {}
        size = 0
        for index, blob in enumerate(manifest.blobs):
            self._positions[blob.name] = index, size
            size += -(-blob.size // PIECE) * _TAG if blob.has_own_file else 0
        self._tags = bytearray(size)

    @classmethod
    def open(cls, sealing_key: str, data: bytes) -> tuple[Manifest, "Seal"]:
        """Decrypt and authenticate a sealed manifest file."""
        parts = manifest_file.split(data)
        content = unwrap(sealing_key, parts.opaque, parts.public)
        size = manifest_file.stated_size(content)
        manifest = manifest_file.decode(content[:size])
        seal = cls(sealing_key, manifest, parts.opaque[:_SALT])
        if len(content) - size != len(seal._tags):
            raise Damaged("the manifest has the wrong number of tags")
        seal._tags[:] = content[size:]
        return manifest, seal

    def close(self) -> bytes:
        """Return the sealed manifest file. Call this once, after `protect` of every piece."""
        public = manifest_file.public_part(manifest_file.outline(self._manifest))
        content = manifest_file.encode(self._manifest) + self._tags
        opaque = wrap(self._sealing_key, content, public, self._salt)
        return manifest_file.join(manifest_file.Parts(True, public, opaque, self._manifest.format))

    def protect(self, blob: Blob, offset: int, piece: bytes) -> bytes:
        """Record a piece's tag, and return the piece encrypted."""
        nonce, tag_slice = self._locate(blob, offset)
        cipher = aes_gcm(self._key, nonce).encryptor()
        encrypted = cipher.update(piece) + cipher.finalize()
        self._tags[tag_slice] = cipher.tag
        return encrypted

    def recover(self, blob: Blob, offset: int, stored: Iterable[memoryview]) -> list[bytes]:
        """Authenticate a stored piece, which arrives in parts, and return its plaintext."""
        nonce, tag_slice = self._locate(blob, offset)
        cipher = aes_gcm(self._key, nonce).decryptor()
        piece = b"".join(map(bytes, stored))
        if blob.kind == "device" and self._manifest.format < 3:
            cipher.authenticate_additional_data(piece)
        else:
            piece = cipher.update(piece)
        require_tag(cipher, bytes(self._tags[tag_slice]), blob.name)
        return [piece]

    def _locate(self, blob: Blob, offset: int) -> tuple[bytes, slice]:
        """Return a piece's nonce, and the position of its tag."""
        index, first = self._positions[blob.name]
        start = first + offset // PIECE * _TAG
        return _NONCE.pack(index, offset // PIECE), slice(start, start + _TAG)
