"""Takes an engine off the GPU. We write its memory to files, and the driver saves its contexts."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ray_ckpt.gpu import guard
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.inside import steps
from ray_ckpt.gpu.memory_save import MemorySave, can_pack, gpu_users, inspect, open_gate, ties_of
from ray_ckpt.gpu.sizes import listed_by_nvml
from ray_ckpt.gpu.together import together
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.device import Device
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.timing import Phases

# The packed size of this much GPU memory is estimated from a sample of its chunks, to within about
# 0.5%. For less, the size before packing is close enough.
_WORTH_SAMPLING = 4 << 30
_SAMPLES = 1024


class Estimate(NamedTuple):
    """What a capture would do with the GPU memory, in bytes."""

    stored: int  # what we write to files, after packing
    by_driver: int  # what the driver copies into the processes' RAM; it may be too low
    unused: int  # what is left out because it was declared unused, such as cache pools
    uses_nccl: bool  # whether it would suspend the communicators of several ranks


def estimate(peers: Sequence[Peer], env: Mapping[str, str], host_pids: Collection[int]) -> Estimate:
    """Raises NotCapturable where `save` would. `host_pids` are the PIDs that the owner sees."""
    users = gpu_users(peers)
    guard.require_no_obstacle(ties := ties_of(users))

    def stored_by(index: int) -> int:
        size = _stored(usages[index])
        if size >= _WORTH_SAMPLING and can_pack(Devices(env), usages):
            return users[index].call(steps.packed_size, _SAMPLES)
        return size

    with ExitStack() as afterwards:
        for peer in users:
            afterwards.callback(open_gate, peer)
        usages = together(inspect, users)
        stored = sum(together(stored_by, range(len(users))))
    regions = (region for usage in usages for region in usage["regions"])
    # The threads' stacks are freed before the driver's checkpoint, like our own allocations.
    ours = sum(len(region["stored"]) * CHUNK + region["stack_size"] for region in regions)
    listed = listed_by_nvml(env, host_pids).total() if users else 0
    by_driver = max(listed - ours, sum(sum(usage["left"].values()) for usage in usages))
    unused = sum(usage["unused"] for usage in usages)
    return Estimate(stored, by_driver, unused, guard.use_nccl(ties))


def save(
    peers: Sequence[Peer],
    files: OpenBlobs,
    env: Mapping[str, str],
    phases: Phases,
    *,
    pack: bool = False,
) -> tuple[Device | None, list[Blob]]:
    """Take every process off the GPU, for a snapshot. A Loader brings them back.

    After an error they run as before; if that cannot be done, the error is EngineDied.
    """
    if not (users := gpu_users(peers)):
        return None, []
    saving = MemorySave(users, files, env, phases)
    guard.require_no_obstacle(saving.ties)
    with saving.unmapped(pack=pack) as device:
        saving.checkpoint(device, phases)
    return device, saving.blobs


def _stored(usage: steps.Usage) -> int:
    return sum(region["stored"].count(1) for region in usage["regions"]) * CHUNK
