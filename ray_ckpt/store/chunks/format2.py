"""Opens the shared chunks of a snapshot that was sealed in format 2.

Their addresses have the salt "chunk addresses", and authenticate them. GPU memory is not encrypted.
A chunk of any other kind is encrypted with AES-256-CTR from counter 0. Its AES key is HMAC-SHA256
of its address, under the key that is derived with the salt "chunk contents".
"""

import hmac

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.blobs import Part
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store.chunks.addresses import Addresses
from ray_ckpt.store.chunks.parts import read
from ray_ckpt.store.ciphers import derive
from ray_ckpt.store.pieces import PIECE, write


def open_in_place(sealing_key: str, blob: Blob, addresses: list[bytes], parts: list[Part]) -> None:
    """Decrypt and authenticate chunks that were downloaded into these parts of a local file."""
    if blob.kind != "device":
        for address, (fd, offset, size) in zip(addresses, parts, strict=True):
            key = hmac.digest(derive(sealing_key, b"chunk contents"), address, "sha256")
            cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).decryptor()
            for at in range(offset, offset + size, PIECE):
                write(fd, at, cipher.update(read((fd, at, min(PIECE, offset + size - at)))))
    if Addresses(sealing_key, b"chunk addresses").of(blob.kind, parts) != addresses:
        raise Damaged(f"The blob {blob.name} was altered after it was sealed.")
