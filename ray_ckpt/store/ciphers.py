"""Key derivation and AES-256-GCM, for sealing.py and for chunks.

They have a module of their own so that a download worker can import them without importing msgspec.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import AEADDecryptionContext, Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ray_ckpt.errors import Damaged


def derive(sealing_key: str, salt: bytes) -> bytes:
    """Derive a 32-byte key from the sealing key. Each salt gives an independent one."""
    return HKDF(SHA256(), 32, salt, b"ray-ckpt 1").derive(os.fsencode(sealing_key))


def aes_gcm(key: bytes, nonce: bytes) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES(key), modes.GCM(nonce))


def require_tag(cipher: AEADDecryptionContext, tag: bytes, blob_name: str) -> None:
    """Raise Damaged unless `tag` authenticates all that the cipher was given."""
    try:
        cipher.finalize_with_tag(tag)
    except InvalidTag:
        raise Damaged(f"The blob {blob_name} was altered after it was sealed.") from None
