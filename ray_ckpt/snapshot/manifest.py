"""The manifest: all that listing, verifying and deleting a snapshot need, in any release."""

from typing import Literal

import msgspec

FORMAT = 1

BlobKind = Literal["image", "pages", "files", "device"]


class Blob(msgspec.Struct, frozen=True):
    """One stored file. Its chunks are `chunk_size` long, except the last."""

    name: str
    kind: BlobKind
    size: int
    chunk_size: int
    checksums: bytes  # one little-endian 64-bit word for each chunk


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    key: str  # the lookup key: a digest of `identity`
    id: str  # tells the candidates of one key apart
    name: str  # the workload, for people
    created: float
    identity: dict[str, str]
    inputs_digest: str  # equal for candidates that can stand in for each other
    facts: dict[str, int | str]  # for people: sizes, process count
    blobs: tuple[Blob, ...]
    # Only the release that made a snapshot restores it, so only that release reads this part.
    state: msgspec.Raw

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)
