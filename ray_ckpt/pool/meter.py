"""Measures the node's free memory, and from that what each model takes.

NVML lists processes by the host's PIDs, which a container does not know. So a model's share is the
difference that its change made, while no other model changed on its GPUs.
"""

import os
from collections.abc import Iterable

from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.node.memory import ram_headroom, resident
from ray_ckpt.pool.member import Member
from ray_ckpt.pool.policy import Model, Node, State
from ray_ckpt.sandbox.supervisor.children import children_by_parent


class Meter:
    def __init__(self) -> None:
        try:
            self._devices: Devices | None = Devices(os.environ)
        except Unsupported:
            self._devices = None
        self.gpus = self._devices.uuids if self._devices else []
        self._last = dict.fromkeys(self.gpus, 0)

    def node(self) -> Node:
        return Node(self.free(), ram_headroom())

    def free(self) -> dict[str, int]:
        try:
            if self._devices:
                self._last = dict(zip(self.gpus, self._devices.free(), strict=True))
        except Unsupported:
            pass  # a GPU in trouble fails the models that use it, with the driver's reason
        return self._last

    def environment(self, gpus: Iterable[str]) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if self.gpus else {}


def ram_of(members: Iterable[Member | None]) -> list[int]:
    children, sizes = children_by_parent(), []
    for member in members:
        pids = member.pids() if member else []
        for pid in pids:
            pids += [child for child in children.get(pid, ()) if child not in pids]
        sizes.append(sum(map(resident, pids)))
    return sizes


def learn(model: Model, to: State, before: dict[str, int], after: dict[str, int]) -> None:
    """Update a model's sizes from the free memory around its move from `model.state`.

    Falling asleep tells the most, since the loader may still hold memory after a wake.
    """
    if not model.gpus:
        return
    freed = max(0, *(after[gpu] - before[gpu] for gpu in model.gpus))
    taken = max(0, *(before[gpu] - after[gpu] for gpu in model.gpus))
    size = model.size or 0
    if to == "awake":
        model.size = model.held + taken if model.size is None else size
    elif model.state == "awake" and to == "standby":
        model.context = max(size - freed, 0) if model.context is None else model.context
        model.size = model.context + freed
    elif model.state == "awake":
        model.size = freed or size
    elif model.state == "standby" and model.size is not None:
        model.size, model.context = size - model.held + freed, freed
