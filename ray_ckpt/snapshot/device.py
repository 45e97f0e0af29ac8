"""The GPU state in a snapshot, by process and GPU."""

from collections import Counter

import msgspec

from ray_ckpt.snapshot.chunks import CHUNK


class Region(msgspec.Struct, frozen=True, kw_only=True):
    """One process's allocations on one GPU, concatenated and split into 2 MiB chunks."""

    gpu: int  # an index into Device.visible
    allocations: list[tuple[int, int]]  # address and size
    stored: bytes  # one byte for each chunk: 1 if it is stored, or 0 if it was all zeros
    blobs: list[str]  # their names, in order; all but the last have the same number of chunks
    # A hash of each stored chunk, computed on the GPU with a random key that the process keeps. A
    # sleep compares these to find the chunks that still equal the snapshot, and need no copying.
    fingerprints: bytes = b""
    # The bytes that the CUDA context reserves for the stacks of all GPU threads together. They are
    # freed before the capture, and allocated again in a restore.
    stack_size: int = 0

    @property
    def size(self) -> int:
        return sum(size for _, size in self.allocations)


class Process(msgspec.Struct, kw_only=True):
    pid: int
    gpus: list[int]  # for each of its CUDA device numbers, an index into Device.visible
    regions: list[Region]
    # NVIDIA's checkpoint API copies the CUDA contexts, and any GPU memory that native/alloc did not
    # allocate, into the process's RAM. This is the size of that copy.
    driver_bytes: int = 0
    # The parts of it that the program has allocated, by the reason that native/alloc left them.
    left_to_driver: dict[str, int] = {}
    is_python: bool = True  # if not, a helper takes its steps
    # The free GPU memory that the driver needs to restore its checkpoint, by index into `visible`.
    driver_memory: dict[int, int] = {}
    # The free GPU memory that its suspended NCCL communicators need to resume, likewise. It has an
    # entry for each GPU on which the process is one of several ranks.
    communicator_memory: dict[int, int] = {}


class Device(msgspec.Struct, frozen=True, kw_only=True):
    visible: list[str]  # UUIDs, in the order in which the engine was given them
    # The model of each GPU that CUDA_VISIBLE_DEVICES left out, by UUID. To restore onto other GPUs,
    # the driver must be told a replacement for every GPU of the host.
    hidden: dict[str, str]
    processes: list[Process]
    kernels: dict[str, bytes]  # our GPU kernels, compiled, so that a restore needs no compiler

    def facts(self) -> dict[str, int]:
        """Byte counts for the manifest: allocated, all zero, and saved by the driver, and why."""
        regions = [region for process in self.processes for region in process.regions]
        left: Counter[str] = Counter()
        for process in self.processes:
            left.update(process.left_to_driver)
        return {
            "gpu_processes": len(self.processes),
            "gpu_bytes": sum(region.size for region in regions),
            "gpu_zero_bytes": sum(region.stored.count(0) for region in regions) * CHUNK,
            "gpu_driver_bytes": sum(process.driver_bytes for process in self.processes),
            **{f"gpu_driver_bytes_{reason}": size for reason, size in left.items()},
        }
