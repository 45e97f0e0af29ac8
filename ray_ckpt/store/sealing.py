"""Authentication and encryption under RAY_CKPT_KEY, with AES-256-GCM.

Each seal has a key of its own, derived from the secret and a random salt, so a nonce need only
name a position. Tags are kept in the manifest, which leaves a blob's size and offsets unchanged.
"""

import os
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ray_ckpt.errors import Damaged, Unsupported
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store.files import PIECE

_SALT, _TAG = 32, 16
_NONCE = struct.Struct(">IQ")  # the blob's place in the manifest, and the piece's in the blob
_MESSAGE = b"\xff" * _NONCE.size


def derive(secret: str, salt: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, b"ray-ckpt 1").derive(os.fsencode(secret))


def wrap(secret: str, data: bytes, context: bytes, salt: bytes | None = None) -> bytes:
    salt = salt or os.urandom(_SALT)
    return salt + AESGCM(derive(secret, salt)).encrypt(_MESSAGE, data, context)


def unwrap(secret: str, data: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(derive(secret, data[:_SALT])).decrypt(_MESSAGE, data[_SALT:], context)
    except InvalidTag:
        raise Unsupported("it was sealed with another RAY_CKPT_KEY, or altered since") from None


class Seal:
    """The key and the tags of one snapshot."""

    def __init__(self, secret: str, manifest: Manifest, salt: bytes | None = None) -> None:
        self._secret, self._manifest = secret, manifest
        self._salt = salt or os.urandom(_SALT)
        self._key = derive(secret, self._salt)
        self._places: dict[str, tuple[int, int]] = {}
        size = 0
        for index, blob in enumerate(manifest.blobs):
            self._places[blob.name] = index, size
            size += -(-blob.size // PIECE) * _TAG
        self._tags = bytearray(size)

    @classmethod
    def open(cls, secret: str, data: bytes) -> tuple[Manifest, "Seal"]:
        parts = manifest_file.split(data)
        content = unwrap(secret, parts.opaque, parts.public)
        size = manifest_file.stated_size(content)
        manifest = manifest_file.decode(content[:size])
        seal = cls(secret, manifest, parts.opaque[:_SALT])
        if len(content) - size != len(seal._tags):
            raise Damaged("the manifest has the wrong number of tags")
        seal._tags[:] = content[size:]
        return manifest, seal

    def close(self) -> bytes:
        """The manifest file. Call it once, after every piece was protected."""
        public = manifest_file.public_part(manifest_file.outline(self._manifest))
        content = manifest_file.encode(self._manifest) + self._tags
        opaque = wrap(self._secret, content, public, self._salt)
        return manifest_file.join(manifest_file.Parts(True, public, opaque))

    def protect(self, blob: Blob, offset: int, piece: bytes) -> bytes:
        """A piece as it is stored."""
        nonce, place = self._locate(blob, offset)
        cipher = Cipher(algorithms.AES(self._key), modes.GCM(nonce)).encryptor()
        if blob.kind == "device":
            cipher.authenticate_additional_data(piece)
        else:
            piece = cipher.update(piece)
        cipher.finalize()
        self._tags[place] = cipher.tag
        return piece

    def recover(self, blob: Blob, offset: int, piece: memoryview) -> bytes | memoryview:
        """A stored piece as it was written. Nothing is returned unless it is authentic."""
        nonce, place = self._locate(blob, offset)
        mode = modes.GCM(nonce, bytes(self._tags[place]))
        cipher = Cipher(algorithms.AES(self._key), mode).decryptor()
        plain: bytes | memoryview = piece
        if blob.kind == "device":
            cipher.authenticate_additional_data(piece)
        else:
            plain = cipher.update(piece)
        try:
            cipher.finalize()
        except InvalidTag:
            raise Damaged(
                f"The blob {blob.name} was altered after it was sealed (at byte {offset})."
            ) from None
        return plain

    def _locate(self, blob: Blob, offset: int) -> tuple[bytes, slice]:
        index, first = self._places[blob.name]
        start = first + offset // PIECE * _TAG
        return _NONCE.pack(index, offset // PIECE), slice(start, start + _TAG)
