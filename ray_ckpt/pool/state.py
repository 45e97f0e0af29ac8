"""What the policy decides from: the pool's limits, the node, and the state of each model."""

from typing import Annotated, Literal

import msgspec

from ray_ckpt.fields import PositiveCount, Seconds, Setting
from ray_ckpt.gpu.sleep_plan import CONVERSATION_RAM

# What a model has on the GPU: all that it uses; its CUDA context and some or all of its weights and
# conversations; only that context; or nothing. A stopped model has no processes either, and at most
# a snapshot. A "sleeper" is resident, on standby or asleep.
State = Literal["awake", "resident", "standby", "asleep", "stopped"]
SLEEPING = ("resident", "standby", "asleep")
WITH_CONTEXT = ("resident", "standby")


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    max_awake: PositiveCount | None = None
    idle_seconds: Seconds = 300
    time_slice: Seconds = 5
    max_queue: PositiveCount = 256
    # How long a request waits for another model's request, or for a start that no one wants.
    max_wait: Seconds = 120
    keep_resident: Annotated[bool, Setting("true or false")] = True
    conversation_ram: int = CONVERSATION_RAM  # for each model, in bytes


class Node(msgspec.Struct, frozen=True):
    """This machine's memory, in bytes, and the links between its GPUs, which are named by UUID."""

    gpu_free: dict[str, int]
    gpu_capacity: dict[str, int]
    ram_free: int
    # For each two GPUs, in the order of `gpu_free`: the higher, the slower the link between them.
    link_costs: dict[tuple[str, str], int] = {}


class Model(msgspec.Struct, kw_only=True, eq=False):
    name: str
    gpu_count: int = 1
    pinned: bool = False

    state: State = "stopped"
    target: State | None = None  # the state that it is changing to
    gpus: tuple[str, ...] = ()
    must_stop: bool = False  # it has crashed, or was replaced or removed
    must_sleep: bool = False  # it was asked to leave the GPU
    # It does not count towards max_awake, since it is the next or the previous version of a model.
    is_extra: bool = False
    has_snapshot: bool = False
    must_keep_context: bool = False  # it can go on standby, but never be asleep
    can_be_resident: bool = False
    can_pause_generation: bool = False  # it can go to sleep while requests run, and go on later
    needs_gpus_alone: bool = False  # no other model may be awake on its GPUs while it is
    # It has failed to start or wake beside the contexts that other models must keep.
    needs_empty_gpus: bool = False
    is_changed: bool = False  # stopping it would lose something, such as new weights
    has_lost_changes: bool = False  # it ended while changed, and stays stopped until a restart
    not_before: float = 0  # the earliest time for its next start or wake

    running: int = 0
    running_since: float | None = None  # when its oldest running request was admitted
    waiting_since: float | None = None
    awake_since: float = 0
    last_used: float = 0
    draining_since: float | None = None  # since when its new requests wait, so that it can leave
    is_in_the_way: bool = False  # it would leave the GPU, but for its running requests

    # In bytes, as the model last reported them. A model of unknown size gets a whole GPU.
    size: int | None = None  # on each of its GPUs, while it is awake
    context: int = 0  # the part of `size` that it keeps on standby
    resident: int = 0  # what it keeps besides, while it is resident
    resident_cache: int = 0  # the part of that which is KV cache in use
    unbacked: int = 0  # the part of `size` that its KV cache has not taken, and may take when awake
    ram: int | None = None  # what its processes used after its last start
    sleep_ram: int = 0  # the RAM that its next sleep is expected to take, if it has no snapshot

    def excludes(self, other: "Model") -> bool:
        """Whether the two must not be awake on one GPU. A pin is the user's choice, and wins."""
        is_exclusive = self.needs_gpus_alone or other.needs_gpus_alone
        return is_exclusive and other is not self and not (self.pinned or other.pinned)

    @property
    def on_gpu(self) -> int:
        """The bytes on each of its GPUs that it has a right to now. See also residents.py."""
        if self.state in WITH_CONTEXT:
            return self.context
        return (self.size or 0) if self.state == "awake" else 0

    @property
    def allocated(self) -> int:
        """The bytes that it really has on each of its GPUs."""
        return self.on_gpu - self.unbacked if self.state == "awake" else self.on_gpu + self.resident

    @property
    def is_irreplaceable(self) -> bool:
        """Whether stopping this sleeper would lose changes, or requests that are paused."""
        return self.is_changed or self.running > 0

    @property
    def freed_by_sleep(self) -> int:
        """The bytes on each of its GPUs that it can give up without being stopped."""
        return max(self.on_gpu - self.context, 0) if self.must_keep_context else self.on_gpu
