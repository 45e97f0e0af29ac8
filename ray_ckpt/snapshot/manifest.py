"""The manifest: all that listing, verifying and deleting a snapshot need, in any release."""

import struct
from typing import Literal

import msgspec

FORMAT = 2

BlobKind = Literal["image", "pages", "files", "device"]


class Blob(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run of stored bytes. Each checksum covers `chunk_size` of them, once they are unpacked."""

    name: str
    kind: BlobKind
    size: int
    chunk_size: int
    checksums: bytes  # one little-endian 64-bit word for each chunk
    shared: bool = False  # stored by content, as the chunk map says; else in the snapshot's folder
    packed: bytes = b""  # if any GPU chunk is packed: each one's stored size, as a 32-bit word

    def stored_sizes(self) -> list[int]:
        """The units in which it is shared. A held file is one: a process maps it as a whole."""
        if self.packed:
            return [size for (size,) in struct.iter_unpack("<I", self.packed)]
        if self.kind != "device":
            return [self.size]
        whole, rest = divmod(self.size, self.chunk_size)
        return [self.chunk_size] * whole + [rest] * bool(rest)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    key: str  # the lookup key: a digest of `identity`
    id: str  # distinguishes the snapshots of one key
    name: str  # the workload's display name
    application: str = ""  # the Serve application that captured it
    model_id: str = ""  # equal for the versions of one model; empty if an earlier release wrote it
    created: float
    identity: dict[str, str]
    inputs_digest: str  # equal for snapshots with the same inputs, which are interchangeable
    replaces: tuple[str, ...] = ()  # ids of such snapshots that did not restore on its node
    facts: dict[str, int | str]  # for display: sizes, process count
    blobs: tuple[Blob, ...]
    chunks: str = ""  # the chunk map's digest, if any blob is shared
    # Only the release that made a snapshot restores it, so only that release reads this part.
    state: msgspec.Raw

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)
