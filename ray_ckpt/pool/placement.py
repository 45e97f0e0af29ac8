"""Works out on which GPUs a model can go, and which other models must make room there.

A model may report less GPU memory than it uses. So no model is refused for lack of memory while
others could still leave its GPU.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.pool.moves import Moves
from ray_ckpt.pool.state import WITH_CONTEXT, Model, Node
from ray_ckpt.sizes import show_size

# A loader is a helper process that refills a model's GPU memory in a wake, and it needs a CUDA
# context of its own. Room is left for two: the loader of the model that wakes now, and the one that
# a model on standby keeps ready for its next wake.
GPU_RESERVE = 2 * CONTEXT_SIZE
# A GPU counts as having as much room as another if it has at least this share of the other's.
_SIMILAR_ROOM = 0.9


class Placement(NamedTuple):
    """What it takes to fit a model on one GPU. Placements sort from the best to the worst."""

    stops_a_model: bool  # whether contexts that another model must keep are in the way
    busy_victims: int
    is_changing: bool  # whether a model on this GPU is changing its state now
    victim_count: int
    shortfall: int  # the bytes that must be freed; negative if there is memory to spare
    gpu: str
    victims: list[Model]  # the awake models that must make room

    @property
    def is_costly(self) -> bool:
        return self.stops_a_model or self.busy_victims > 0


class Gpus:
    """The node's GPUs and the models on them, as one plan finds them."""

    def __init__(
        self, models: Sequence[Model], node: Node, moves: Moves, is_busy: Callable[[Model], bool]
    ) -> None:
        self._models = models
        self._node = node
        self._moves = moves
        self._is_busy = is_busy

    def possible(self, model: Model) -> list[str] | NoRoom:
        """The GPUs on which it may fit once others have left, or an error if there are too few."""
        size = model.size or 0
        room = {gpu: self._reported_room(gpu) for gpu in self._node.gpu_free}
        if model.is_irreplaceable or sum(it >= size for it in room.values()) < model.gpu_count:
            # Before refusing it, allow for models that use more than they have reported.
            room = self._hoped_for_room(model)
        possible = [gpu for gpu in room if room[gpu] >= size]
        if len(possible) >= model.gpu_count:
            return possible
        return NoRoom(
            f"it needs {show_size(size)} of GPU memory, and pinned models and other programs "
            f"leave {show_size(sorted(room.values())[-model.gpu_count])}."
        )

    def best(
        self, model: Model, possible: list[str], placements: dict[str, Placement]
    ) -> list[Placement] | None:
        """Of the best-linked sets of `possible` GPUs, choose the one that is easiest to clear.

        `placements` has the GPUs that the model can have now. Returns None if it must wait.
        """
        links_differ = len(set(self._node.link_costs.values())) > 1
        if links_differ and model.size is None and model.gpu_count > 1:
            # It may need all the memory, so a good link must not put it beside a pinned model.
            room = self._hoped_for_room(model)
            enough = _SIMILAR_ROOM * sorted(room.values())[-model.gpu_count]
            possible = [gpu for gpu in possible if room[gpu] >= enough]
        sets = _best_linked(tuple(possible), model.gpu_count, tuple(self._node.link_costs.items()))
        choices = ([placements[gpu] for gpu in it] for it in sets if placements.keys() >= set(it))
        return min(choices, key=lambda choice: sorted(choice, reverse=True), default=None)

    def placement(self, model: Model, gpu: str, candidates: Sequence[Model]) -> Placement:
        """`candidates` are the awake models that may be evicted, in the order of eviction."""
        free = self._node.gpu_free[gpu]
        victims = [it for it in candidates if gpu in it.gpus]
        others = self.can_leave(gpu, model)
        if model.size is None:
            # Servers size their KV cache by the free memory, so a first start gets all of it.
            # The shortfall is at least 1, so that even a model that reports 0 bytes has to leave.
            shortfall = max(sum(it.on_gpu for it in others), 1) if others else -free
            is_tight = model.needs_empty_gpus
        else:
            shortfall = model.size - model.on_gpu + GPU_RESERVE - free
            surplus = freed_by_sleep(victims + self.on_standby(gpu, model)) - shortfall
            is_tight = surplus < 0
            # Spare each victim without which enough is freed, from the last in eviction order.
            for spared in reversed(victims.copy()):
                if surplus >= spared.freed_by_sleep and not model.excludes(spared):
                    surplus -= spared.freed_by_sleep
                    victims.remove(spared)
        return Placement(
            stops_a_model=is_tight and any(it.must_keep_context for it in others),
            busy_victims=sum(map(self._is_busy, victims)),
            is_changing=gpu in self._moves.changing,
            victim_count=len(victims),
            shortfall=shortfall,
            gpu=gpu,
            victims=victims,
        )

    def is_excluded(self, model: Model, gpus: Sequence[str]) -> bool:
        """Whether a model that must not be awake beside this one is awake on these GPUs."""
        others = (it for gpu in gpus for it in self._on(gpu))
        return any(it.state == "awake" and model.excludes(it) for it in others)

    def on_standby(self, gpu: str, besides: Model) -> list[Model]:
        """The sleepers here whose contexts may be freed to make room for `besides`."""
        others = (it for it in self._on(gpu) if it.state in WITH_CONTEXT and it is not besides)
        return [it for it in others if not it.must_keep_context or _may_stop(it, besides)]

    def can_leave(self, gpu: str, besides: Model) -> list[Model]:
        """The models that could free memory here, including those that are doing so already."""
        awake = [it for it in self._on(gpu) if it.state == "awake" and not it.pinned]
        return awake + self.on_standby(gpu, besides)

    def _hoped_for_room(self, model: Model) -> dict[str, int]:
        """For each GPU, `_room_at_best` if a model can leave it, or else `_reported_room`."""
        return {
            gpu: self._room_at_best(gpu) if self.can_leave(gpu, model) else self._reported_room(gpu)
            for gpu in self._node.gpu_free
        }

    def _reported_room(self, gpu: str) -> int:
        """The memory that would be free if every model that is allowed to leave this GPU did."""
        movable = (it for it in self._on(gpu) if not (it.pinned and it.state == "awake"))
        # A model on standby keeps a loader ready, whose context is not in the model's report.
        loaders = sum(CONTEXT_SIZE for it in self._on(gpu) if it.state == "standby")
        return self._node.gpu_free[gpu] + sum(it.on_gpu for it in movable) + loaders

    def _room_at_best(self, gpu: str) -> int:
        """An upper bound for `_reported_room`: all the memory but that of awake pinned models."""
        pinned = (it for it in self._on(gpu) if it.pinned and it.state == "awake")
        return self._node.gpu_capacity[gpu] - sum(it.on_gpu for it in pinned)

    def _on(self, gpu: str) -> Iterator[Model]:
        return (it for it in self._models if gpu in it.gpus)


def freed_by_sleep(models: Sequence[Model]) -> int:
    return sum(it.freed_by_sleep for it in models)


def _may_stop(sleeper: Model, wanted: Model) -> bool:
    """Whether a sleeper that must keep its contexts may be stopped to make room for `wanted`.

    A model of unknown size is first tried beside the contexts, which are small.
    """
    return not sleeper.is_irreplaceable and (wanted.size is not None or wanted.needs_empty_gpus)


@functools.lru_cache  # A plan is made 20 times a second, and 16 GPUs have 12,870 sets of eight.
def _best_linked(
    gpus: tuple[str, ...], count: int, link_costs: tuple[tuple[tuple[str, str], int], ...]
) -> list[tuple[str, ...]]:
    """The sets of `count` GPUs whose slowest link is the fastest, then the next slowest, and so on.

    Each set is in the node's order, as in `ray-ckpt build`. The lookup key says which ranks have
    which link, so the sets are also alike in that, and one snapshot restores on all of them.
    """
    cost_of = dict(link_costs)

    def cost(chosen: tuple[str, ...]) -> tuple[list[int], list[int]]:
        costs = [cost_of.get(pair, 0) for pair in combinations(chosen, 2)]
        return sorted(costs, reverse=True), costs

    costs = {chosen: cost(chosen) for chosen in combinations(gpus, count)}
    lowest = min(costs.values())
    return [chosen for chosen in costs if costs[chosen] == lowest]
