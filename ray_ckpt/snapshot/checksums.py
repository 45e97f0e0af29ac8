"""Computes a stored blob's checksums on the CPU, unpacking GPU memory where it is packed."""

from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import Extents
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.threads import in_parallel

_STALL_SECONDS = 60


def checksums_of(blob: Blob, extents: Extents) -> bytes:
    if blob.kind != "device":
        return bulk.checksum_file(extents.fds[0], 0, blob.size, blob.chunk_size)
    parts = list(extents.split(blob.stored_sizes()))
    sums = [b""] * len(parts)

    def add(index: int) -> None:
        if blob.packed and parts[index][2] < blob.chunk_size:
            sums[index] = bulk.checksum_packed(*parts[index])
        else:
            sums[index] = bulk.checksum_file(*parts[index], blob.chunk_size)

    in_parallel(add, range(len(parts)), _STALL_SECONDS)
    return b"".join(sums)
