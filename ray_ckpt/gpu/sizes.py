"""How much memory one engine uses, counted without regard to what else happens on its GPUs.

The allocator library knows its own allocations exactly. It does not see the CUDA context or the
memory from other allocators, which are called the "context" here. NVML's list of processes gives
their size. Some drivers list processes by the host's PIDs, which a container does not know. The
size is then the amount that the driver copied to RAM at the engine's last checkpoint, and is
unknown before the first one. So a size may be too low, and whoever uses it must allow for that.
"""

from collections import Counter
from collections.abc import Collection, Mapping

import msgspec

from ray_ckpt.gpu import devices
from ray_ckpt.gpu.nvml import Nvml
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.device import Process

BytesByGpu = Counter[int]  # by index among the engine's visible GPUs


class Sizes(msgspec.Struct, frozen=True):
    """In bytes. For an engine with several GPUs, a GPU size is the largest of them."""

    awake: int = 0  # GPU memory that it uses while it is awake
    standby: int = 0  # the part of that which it keeps on standby
    resident: int = 0  # what it has on the GPU besides, if it is resident now
    resident_cache: int = 0  # the part of that which is KV cache, and goes last
    unbacked: int = 0  # the part of `awake` that its KV cache takes only once it needs it
    can_be_resident: bool = False
    can_pause_generation: bool = False  # whether a sleep need not wait for running requests
    saved_in_ram: int = 0  # GPU memory that is now in the owner's RAM, where no process maps it
    kept_in_ram: int = 0  # what an earlier sleep has saved there, which the next need not copy
    left_out: int = 0  # GPU memory that this sleep did not save as it is unused, like cache pools
    must_keep_context: bool = False  # if so, every sleep ends on standby
    # Its ranks were restored with NCCL. The one GPU fault that we know of comes when such a rank
    # takes turns on its GPU with another process (see guard.py).
    needs_gpus_alone: bool = False


def listed_by_nvml(env: Mapping[str, str], pids: Collection[int]) -> BytesByGpu:
    """What NVML lists for these processes. It is empty if NVML does not know them by these PIDs.

    Memory that a loader has handed over may be listed under the loader for as long as that lives.
    Call this in the owner only: NVML hangs in a process that the driver has checkpointed.
    """
    if not (gpus := devices.find(env)):
        return Counter()
    nvml = Nvml(env)
    return +Counter({gpu: nvml.used_by(uuid, pids) for gpu, uuid in enumerate(gpus.uuids)})


def used_by_anyone(env: Mapping[str, str]) -> BytesByGpu:
    """All that is in use on the visible GPUs, which bounds the size of any one engine."""
    if not (gpus := devices.find(env)):
        return Counter()
    nvml = Nvml(env)
    return Counter({gpu: nvml.memory(uuid).used for gpu, uuid in enumerate(gpus.uuids)})


def unmapped(processes: Collection[Process]) -> BytesByGpu:
    """What saved processes gave up apart from their contexts: allocations and thread stacks."""
    sizes = BytesByGpu()
    for process in processes:
        for region in process.regions:
            sizes[region.gpu] += region.size + region.stack_size
    return sizes


def checkpointed(processes: Collection[Process]) -> BytesByGpu:
    """The size of the contexts, going by how much RAM the driver's checkpoint took for them."""
    sizes = BytesByGpu()
    for process in processes:
        # GPU memory comes in whole chunks. The remainder is the process's other use of RAM.
        size = round(process.driver_bytes / CHUNK) * CHUNK
        for gpu in process.driver_memory:
            sizes[gpu] += size // len(process.driver_memory)
    return sizes
