"""Measures the node's free memory and GPU links, and the RAM of each model's processes."""

import os
from collections.abc import Iterable
from contextlib import suppress

from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu import devices
from ray_ckpt.gpu.nvml import Nvml
from ray_ckpt.node.memory import ram_headroom, resident
from ray_ckpt.pool.member import Member
from ray_ckpt.pool.state import Node
from ray_ckpt.sandbox.supervisor.children import children_by_parent

# The kinds of link that `Nvml.link` names, from the fastest to the slowest.
_LINKS = ("NVLink", "PCIe PIX", "PCIe PXB", "PCIe PHB", "PCIe NODE", "PCIe SYS")
_LINKS_BY_SPEED = (*_LINKS, *(f"{link} without peer access" for link in _LINKS))


class Meter:
    def __init__(self) -> None:
        found = devices.find(os.environ)
        self.gpus = found.uuids if found else []
        self._nvml = Nvml(os.environ) if found else None
        self._free = dict.fromkeys(self.gpus, 0)
        self._capacity = dict.fromkeys(self.gpus, 0)
        links = found.links() if found and len(self.gpus) > 1 else {}
        self._link_costs = {
            (self.gpus[one], self.gpus[other]): _cost_of(link)
            for (one, other), link in links.items()
        }

    def node(self) -> Node:
        for gpu in self.gpus:
            assert self._nvml is not None
            # If NVML cannot read a GPU, keep its last figures. Models on that GPU then fail by
            # themselves, with the driver's error.
            with suppress(Unsupported):
                memory = self._nvml.memory(gpu)
                self._free[gpu] = memory.free
                self._capacity[gpu] = memory.total
        return Node(self._free, self._capacity, ram_headroom(), self._link_costs)

    def environment(self, gpus: Iterable[str]) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if self.gpus else {}


def _cost_of(link: str) -> int:
    """A link that NVML cannot describe counts as the slowest."""
    return _LINKS_BY_SPEED.index(link) if link in _LINKS_BY_SPEED else len(_LINKS_BY_SPEED)


def ram_of(members: Iterable[Member | None]) -> list[int]:
    """For each member, the RAM that its processes and their descendants use."""
    children = children_by_parent()
    sizes = []
    for member in members:
        pids = member.pids() if member else []
        for pid in pids:
            pids += [child for child in children.get(pid, ()) if child not in pids]
        sizes.append(sum(map(resident, pids)))
    return sizes
