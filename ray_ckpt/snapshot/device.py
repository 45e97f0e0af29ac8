"""What a snapshot holds of the GPUs, for each process and each GPU."""

import msgspec

CHUNK = 2 << 20


class Region(msgspec.Struct, frozen=True, kw_only=True):
    """One process's allocations on one GPU, taken as one row of 2 MiB chunks."""

    gpu: int  # an index into Device.visible
    allocations: list[tuple[int, int]]  # address and size
    stored: bytes  # for each chunk 1, or 0 if it held only zeros
    blobs: list[str]  # the stored chunks in order; all but the last blob are of one size

    @property
    def size(self) -> int:
        return sum(size for _, size in self.allocations)


class Process(msgspec.Struct, kw_only=True):
    pid: int
    gpus: list[int]  # for each of its CUDA ordinals, an index into Device.visible
    regions: list[Region]
    # Contexts, and memory that the allocator library did not see, go the driver's own way.
    driver_bytes: int = 0  # what that added to the process image
    driver_memory: dict[int, int] = {}  # what the driver needs back, by GPU


class Device(msgspec.Struct, frozen=True, kw_only=True):
    visible: list[str]  # UUIDs, in the order in which the engine was given them
    hidden: dict[str, str]  # the host's other GPUs: UUID and model
    processes: list[Process]
    kernel: bytes  # the checksum kernel, compiled, so that a restore needs no compiler

    def facts(self) -> dict[str, int]:
        """For the manifest: how many bytes went which way."""
        regions = [region for process in self.processes for region in process.regions]
        return {
            "gpu_processes": len(self.processes),
            "gpu_bytes": sum(region.size for region in regions),
            "gpu_zero_bytes": sum(region.stored.count(0) for region in regions) * CHUNK,
            "gpu_driver_bytes": sum(process.driver_bytes for process in self.processes),
        }
