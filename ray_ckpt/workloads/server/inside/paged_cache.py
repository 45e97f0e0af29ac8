"""Works out which bytes of a KV cache belong to the slots that are in use.

A "slot" is what a server hands to a request: a token, a block of tokens, or a recurrent state. Slot
0 takes the output of padding, and always counts as in use. We track the slots in at most 1,024
groups of neighbours, and a group is in use if any of its slots is.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy

from ray_ckpt.gpu import layout
from ray_ckpt.gpu.inside import tiles
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK

Mask = Any  # a NumPy array with a truth value for each slot

_MOST_GROUPS = 1024


class Cost(NamedTuple):
    """Says how much RAM it takes to save some of a cache's slots."""

    slot_bytes: int
    rounding: int  # the extra bytes for each run of groups, since whole chunks are saved

    def of(self, used: Mask) -> int:
        return sum((end - first) * self.slot_bytes + self.rounding for first, end in _runs(used))


class _Stripe(NamedTuple):
    """A part of a tensor in which the slots follow each other, such as one layer's keys."""

    address: int
    stride: int
    gap: int  # the bytes from the end of one slot to the next, which other tensors may use

    def range_of(self, first: int, end: int) -> Run:
        """It includes the gaps on both sides."""
        return self.address + first * self.stride - self.gap, (end - first) * self.stride + self.gap


class PagedCache:
    """The buffers that one allocator's slots lie in."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.buffers: list[Run] = []
        self.is_on_gpu = False
        self._tensors: list[Any] = []  # so that their addresses stay valid
        self._stripes: set[_Stripe] = set()
        self._group_size = _group_size(slots)
        self._unbacked: set[int] = set()  # the groups that may lack memory

    def add(self, buffer: Any, views: Iterable[tuple[Any, int]]) -> bool:
        """Add a dense tensor, given the views of it and the dimension of the slots in each.

        Returns False, and adds nothing, unless the views account for all of its bytes.
        """
        stripes: set[_Stripe] = set()
        for view, dimension in views:
            if not (found := self._stripes_of(view, dimension)):
                return False
            stripes.update(found)
        whole = buffer.data_ptr(), buffer.nbytes
        if layout.without([whole], layout.united(it.range_of(0, self.slots) for it in stripes)):
            return False
        self.buffers.append(whole)
        self.is_on_gpu = buffer.device.type == "cuda"
        self._tensors.append(buffer)
        self._stripes |= stripes
        return True

    def cost(self) -> Cost:
        slot_bytes = layout.size_of(self.buffers) // self.slots
        places = slot_bytes // max((it.stride for it in self._stripes), default=1)
        return Cost(slot_bytes, CHUNK * places * self.is_on_gpu)

    def unused_ranges(self, used: Mask) -> list[Run]:
        return layout.without(self.buffers, self._ranges(_runs(used)))

    def release(self, used: Mask) -> None:
        """Free the GPU memory of the other slots. From now on, `require` must precede their use."""
        runs = _runs(used)
        size = self._group_size
        self._unbacked = set(range(-(-self.slots // size)))
        for first, end in runs:
            self._unbacked -= set(range(first // size, -(-end // size)))
        tiles.release(self.buffers, self._ranges(runs))

    def require(self, slots: Iterable[int]) -> None:
        """Make sure that these slots have memory."""
        size = self._group_size
        if self._unbacked and (missing := self._unbacked & {slot // size for slot in slots}):
            tiles.back(self._ranges([(at * size, (at + 1) * size) for at in missing]))
            self._unbacked -= missing

    def _ranges(self, runs: Sequence[tuple[int, int]]) -> list[Run]:
        return layout.united(
            stripe.range_of(first, min(end, self.slots))
            for stripe, (first, end) in product(self._stripes, runs)
        )

    def _stripes_of(self, view: Any, dimension: int) -> list[_Stripe]:
        """The list is empty if the slots overlap each other, or do not divide that dimension."""
        rows, remainder = divmod(view.shape[dimension], self.slots)
        strides = [stride * view.element_size() for stride in view.stride()]
        others = [
            it for at, it in enumerate(zip(view.shape, strides, strict=True)) if at != dimension
        ]
        step = strides[dimension]
        extent = view.element_size() + sum((n - 1) * it for n, it in others if it <= step)
        if remainder or not rows or extent > step:
            return []
        outer = [range(0, n * it, it) for n, it in others if it > step]
        return [
            _Stripe(view.data_ptr() + sum(offsets), rows * step, step - extent)
            for offsets in product(*outer)
        ]


def _group_size(slots: int) -> int:
    return -(-slots // _MOST_GROUPS)


def _runs(used: Mask) -> list[tuple[int, int]]:
    """The first slot and the end of each run of groups that are in use."""
    size = _group_size(len(used))
    groups = numpy.logical_or.reduceat(used, numpy.arange(0, len(used), size))
    groups[0] = True
    edges = numpy.flatnonzero(numpy.diff(groups, prepend=False, append=False)) * size
    return [(first, min(end, len(used))) for first, end in edges.reshape(-1, 2).tolist()]
