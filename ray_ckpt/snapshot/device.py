"""The GPU state in a snapshot, by process and GPU."""

import msgspec

from ray_ckpt.snapshot.chunks import CHUNK


class Region(msgspec.Struct, frozen=True, kw_only=True):
    """One process's allocations on one GPU, concatenated and split into 2 MiB chunks."""

    gpu: int  # an index into Device.visible
    allocations: list[tuple[int, int]]  # address and size
    stored: bytes  # for each chunk 1, or 0 if it held only zeros
    blobs: list[str]  # the stored chunks in order; all but the last blob have equally many
    fingerprints: bytes = b""  # of the stored chunks, under a key that the process holds
    stack_size: int = 0  # GPU memory that the context gave up, and takes again

    @property
    def size(self) -> int:
        return sum(size for _, size in self.allocations)


class Process(msgspec.Struct, kw_only=True):
    pid: int
    gpus: list[int]  # for each of its CUDA ordinals, an index into Device.visible
    regions: list[Region]
    # The driver's checkpoint saves contexts, and memory that bypassed the allocator library.
    driver_bytes: int = 0  # the bytes that this added to the process image
    driver_memory: dict[int, int] = {}  # the free memory needed to restore it, by GPU


class Device(msgspec.Struct, frozen=True, kw_only=True):
    visible: list[str]  # UUIDs, in the order in which the engine was given them
    hidden: dict[str, str]  # the host's other GPUs: UUID and model
    processes: list[Process]
    kernels: dict[str, bytes]  # compiled, so that a restore needs no compiler

    def facts(self) -> dict[str, int]:
        """Byte counts for the manifest: allocated, all zero, and saved by the driver."""
        regions = [region for process in self.processes for region in process.regions]
        return {
            "gpu_processes": len(self.processes),
            "gpu_bytes": sum(region.size for region in regions),
            "gpu_zero_bytes": sum(region.stored.count(0) for region in regions) * CHUNK,
            "gpu_driver_bytes": sum(process.driver_bytes for process in self.processes),
        }
