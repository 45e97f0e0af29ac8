"""Decides where each model should be. It is a pure function of its arguments.

Waking one model may first need others, its "victims", to go to sleep. A plan contains only the next
step of each such swap. The caller takes those steps, measures the free memory again, and asks for a
new plan.

Any number of models on a GPU may go to sleep at once. Only one wakes at a time, or two would count
on the same free memory. A start has its GPUs to itself, because a server that starts cold measures
the free memory to size its KV cache.

A model may report less GPU memory than it uses. So no model is refused for lack of memory while
others could still leave its GPU.

A model that must keep its CUDA contexts never goes further than standby. Only stopping it frees
them, which is the last resort, since it then needs a cold start.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from ray_ckpt.errors import NoRoom
from ray_ckpt.fields import PositiveCount, Seconds
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.sizes import show_size

# What a model has on the GPU: everything, only its CUDA context, or nothing. A stopped model has no
# processes either, and at most a snapshot. A "sleeper" is on standby or asleep.
State = Literal["awake", "standby", "asleep", "stopped"]
_SLEEPING = ("standby", "asleep")

# A loader is a helper process that refills a model's GPU memory in a wake, and it needs a CUDA
# context of its own. Room is left for two: the loader of the model that wakes now, and the one that
# a model on standby keeps ready for its next wake.
GPU_RESERVE = 2 * CONTEXT_SIZE
RAM_RESERVE = 1 << 30
_UNMEASURED_RAM = 2 << 30  # what a model is assumed to need for each GPU, until it is measured
# A model still counts as busy this long after a request, since its client may send the next one.
_BETWEEN_REQUESTS_SECONDS = 0.1


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    max_awake: PositiveCount | None = None
    idle_seconds: Seconds = 300
    time_slice: Seconds = 5
    max_queue: PositiveCount = 256


class Node(msgspec.Struct, frozen=True):
    """This machine's memory, in bytes. GPUs are named by UUID."""

    gpu_free: dict[str, int]
    gpu_capacity: dict[str, int]
    ram_free: int


class Model(msgspec.Struct, kw_only=True, eq=False):
    name: str
    gpu_count: int = 1
    pinned: bool = False

    state: State = "stopped"
    target: State | None = None  # the state that it is changing to
    gpus: tuple[str, ...] = ()
    must_stop: bool = False  # it has crashed, or was replaced or removed
    has_snapshot: bool = False
    must_keep_context: bool = False  # it can go on standby, but never be asleep
    # It has failed to start or wake beside the contexts that other models must keep.
    needs_empty_gpus: bool = False
    is_changed: bool = False  # stopping it would lose something, such as new weights
    has_lost_changes: bool = False  # it ended while changed, and stays stopped until a restart
    not_before: float = 0  # the earliest time for its next start or wake

    running: int = 0
    waiting_since: float | None = None
    awake_since: float = 0
    last_used: float = 0
    draining_since: float | None = None  # since when its new requests wait, so that it can leave

    # In bytes, as the model last reported them. A model of unknown size gets a whole GPU.
    size: int | None = None  # on each of its GPUs, while it is awake
    context: int = 0  # the part of `size` that it keeps on standby
    ram: int | None = None  # what its processes used after its last start
    sleep_ram: int = 0  # the RAM that its next sleep is expected to take, if it has no snapshot

    @property
    def on_gpu(self) -> int:
        """The bytes that it has on each of its GPUs now."""
        if self.state == "standby":
            return self.context
        return (self.size or 0) if self.state == "awake" else 0

    @property
    def freed_by_sleep(self) -> int:
        """The bytes on each of its GPUs that it can give up without being stopped."""
        return max(self.on_gpu - self.context, 0) if self.must_keep_context else self.on_gpu


class Move(NamedTuple):
    name: str
    to: State
    gpus: tuple[str, ...]


class Plan(msgspec.Struct):
    moves: list[Move] = []
    draining: set[str] = set()  # awake models whose new requests must wait
    refusals: dict[str, NoRoom] = {}  # by name, why a model cannot be woken


class _Placement(NamedTuple):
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


def plan(models: Sequence[Model], node: Node, limits: Limits, now: float) -> Plan:
    return _Planner(models, node, limits, now).run()


class _Planner:
    def __init__(self, models: Sequence[Model], node: Node, limits: Limits, now: float) -> None:
        self._models = models
        self._node = node
        self._limits = limits
        self._now = now
        self._plan = Plan()
        self._moving: set[str] = set()  # the names of the models that are changing their state
        self._changing: set[str] = set()  # the GPUs of those models
        # GPUs on which a model is possibly taking memory: it is starting, waking or being stopped.
        self._filling: set[str] = set()
        self._exclusive: set[str] = set()  # GPUs on which no other move may begin
        for model in models:
            if model.target:
                self._note_move(model, model.target, model.gpus)
        self._claimed: set[str] = set()  # GPUs that a model which has waited longer will get
        # An awake model can make room for only one other, so each victim is taken off this list.
        self._candidates = sorted(
            (it for it in models if it.state == "awake" and (_is_leaving(it) or not it.pinned)),
            key=self._eviction_order,
        )
        awake = sum("awake" in (it.state, it.target) for it in models)
        self._free_slots = (limits.max_awake or len(models)) - awake
        starting = [it for it in models if it.state == "stopped" and it.target]
        falling_asleep = [it for it in models if it.state == "awake" and it.target in _SLEEPING]
        self._spare_ram = node.ram_free - RAM_RESERVE
        # The RAM that the starts and sleeps under way are expected to take.
        self._promised_ram = sum(map(_ram_of, starting))
        self._promised_ram += sum(it.sleep_ram for it in falling_asleep)
        self._is_freeing_ram = any(it.target == "stopped" for it in models)

    def run(self) -> Plan:
        for model in self._models:
            if model.must_stop and model.state != "stopped":
                self._evict(model, "stopped", at_once=True)
        while self._free_slots < 0 and self._candidates:  # max_awake was lowered
            self._evict(self._candidates.pop(0), "standby")
            self._free_slots += 1
        wanted = filter(self._wants_to_wake, self._models)
        for model in sorted(wanted, key=lambda it: (not it.pinned, it.waiting_since or 0)):
            self._make_room_and_wake(model)
        for model in self._models:
            if model.state in ("awake", "standby") and self._has_expired(model):
                self._evict(model, "asleep")
        if self._spare_ram < 0:
            self._stop_a_sleeper(self._models)
        return self._plan

    def _make_room_and_wake(self, model: Model) -> None:
        if reason := self._why_it_can_never_wake(model):
            self._plan.refusals[model.name] = reason
            return
        placements = self._place(model)
        if placements is None:
            return
        gpus = tuple(placement.gpu for placement in placements)
        self._claimed.update(gpus)
        victims = list(dict.fromkeys(it for each in placements for it in each.victims))
        for victim in victims:
            self._candidates.remove(victim)
        has_slot = bool(victims) or self._take_slot()
        crowded = [it for it in placements if it.victims or it.shortfall > 0]
        is_unsettled = crowded and not self._changing.isdisjoint(gpus)
        if is_unsettled or self._is_blocked(model, "awake", gpus):
            # The free memory is about to change, so begin no new drain and end none.
            self._plan.draining.update(it.name for it in victims if it.draining_since is not None)
            return
        # If nothing more can be freed, try it even though it seems not to fit.
        must_wait = [placement for placement in crowded if self._free_memory(model, placement)]
        if has_slot and not must_wait and (model.state != "stopped" or self._take_ram(model)):
            self._move(model, "awake", gpus)

    def _why_it_can_never_wake(self, model: Model) -> NoRoom | None:
        pins = [it.name for it in self._models if it.pinned and it is not model]
        if len(pins) >= (self._limits.max_awake or len(self._models)):
            return NoRoom(
                f"max_awake is taken up by pinned models ({', '.join(pins)}).", fix="Raise it."
            )
        if 0 < len(self._node.gpu_free) < model.gpu_count:
            return NoRoom(
                f"it takes {model.gpu_count} GPUs, and {len(self._node.gpu_free)} are visible.",
                fix="Give the pool more GPUs, or run the model on fewer.",
            )
        return None

    def _place(self, model: Model) -> list[_Placement] | None:
        """One placement for each GPU that the model takes, or None if it cannot have them now."""
        count = model.gpu_count if self._node.gpu_free else 0
        if not count or (model.state != "stopped" and not model.gpus):
            return []
        possible = self._possible_gpus(model)
        if possible is None:
            return None
        unclaimed = (gpu for gpu in possible if gpu not in self._claimed)
        placements = sorted(self._placement(model, gpu) for gpu in unclaimed)
        best = placements[:count] if len(placements) >= count else None
        if model.state == "stopped":
            # Ranks get their GPUs in the node's order, as they do in `ray-ckpt build`.
            return best and sorted(best, key=lambda it: possible.index(it.gpu))
        # A sleeper can wake only on the GPUs that it had. Its snapshot can be restored on any.
        own = [it for gpu in model.gpus for it in placements if it.gpu == gpu]
        own_are_busy = len(own) < count or any(it.is_costly for it in own)
        best_are_idle = best and not any(it.is_costly or it.is_changing for it in best)
        must_move = bool(set(model.gpus) - set(possible))
        if model.is_changed:
            if must_move and not self._changing:
                reason = NoRoom("its GPU is taken, and moving it would lose its changes.")
                self._plan.refusals[model.name] = reason
        elif must_move or (own_are_busy and best_are_idle and model.has_snapshot):
            self._move(model, "stopped")
            return None
        return own if len(own) == count else None

    def _possible_gpus(self, model: Model) -> list[str] | None:
        """The GPUs on which it may fit once others have left. None if there are too few."""
        size = model.size or 0
        room = {gpu: self._reported_room(gpu) for gpu in self._node.gpu_free}
        if model.is_changed or sum(it >= size for it in room.values()) < model.gpu_count:
            # Before refusing it, allow for models that use more than they have reported.
            room |= {gpu: self._room_at_best(gpu) for gpu in room if self._can_leave(gpu, model)}
        possible = [gpu for gpu in room if room[gpu] >= size]
        if len(possible) >= model.gpu_count:
            return possible
        if not self._changing:
            self._plan.refusals[model.name] = NoRoom(
                f"it needs {show_size(size)} of GPU memory, and pinned models and other programs "
                f"leave {show_size(sorted(room.values())[-model.gpu_count])}."
            )
        return None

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

    def _placement(self, model: Model, gpu: str) -> _Placement:
        free = self._node.gpu_free[gpu]
        victims = [it for it in self._candidates if gpu in it.gpus]
        others = self._can_leave(gpu, model)
        if model.size is None:
            # Servers size their KV cache by the free memory, so a first start gets all of it.
            # The shortfall is at least 1, so that even a model that reports 0 bytes has to leave.
            shortfall = max(sum(it.on_gpu for it in others), 1) if others else -free
            is_tight = model.needs_empty_gpus
        else:
            shortfall = model.size - model.on_gpu + GPU_RESERVE - free
            surplus = _freed_by_sleep(victims + self._on_standby(gpu, model)) - shortfall
            is_tight = surplus < 0
            # Spare each victim without which enough is freed, from the last in eviction order.
            for spared in reversed(victims.copy()):
                if surplus >= spared.freed_by_sleep:
                    surplus -= spared.freed_by_sleep
                    victims.remove(spared)
        return _Placement(
            stops_a_model=is_tight and any(it.must_keep_context for it in others),
            busy_victims=sum(map(self._is_busy, victims)),
            is_changing=gpu in self._changing,
            victim_count=len(victims),
            shortfall=shortfall,
            gpu=gpu,
            victims=victims,
        )

    def _free_memory(self, model: Model, placement: _Placement) -> bool:
        """Make room on one GPU, keeping the contexts that fit. False if no model can leave it."""
        victims = placement.victims
        on_standby = self._on_standby(placement.gpu, model)
        can_sleep_deeper = [it for it in on_standby if not it.must_keep_context]
        missing = placement.shortfall - sum(it.on_gpu - it.context for it in victims)
        # Victims keep their CUDA contexts if the model fits beside those. If a context is larger
        # than reported, the next plan still finds too little memory, and moves its model to asleep.
        can_stand_by = model.size is not None and missing <= _freed_by_sleep(on_standby)
        for victim in victims:
            self._evict(victim, "standby" if can_stand_by else "asleep")
        if not can_stand_by:
            missing = placement.shortfall - _freed_by_sleep(victims)
        if missing > 0 and can_sleep_deeper:
            # Take only one model off standby, and then measure again. The loader that it kept ready
            # frees its context too, which may be enough.
            self._move(min(can_sleep_deeper, key=lambda it: it.last_used), "asleep")
        elif missing > 0 and on_standby and not victims:
            # All others have left, and the memory that was measured since is still too little.
            self._move(min(on_standby, key=_cost_of_stopping), "stopped")
        return bool(self._can_leave(placement.gpu, model))

    def _take_slot(self) -> bool:
        """Whether max_awake allows one more model. If it does not, begin to evict one."""
        if self._free_slots > 0:
            self._free_slots -= 1
            return True
        self._evict_next("standby")
        return False

    def _take_ram(self, model: Model) -> bool:
        """Whether a start may begin now. If no more RAM can be freed, it begins and may fail."""
        need = _ram_of(model)
        if need > self._spare_ram - self._promised_ram:
            unchanged = [it for it in self._models if not it.is_changed]
            if self._promised_ram or self._stop_a_sleeper(unchanged):
                return False
            # Do not stop an awake model for one whose RAM use is not measured yet.
            if model.ram is not None and self._evict_next("stopped"):
                self._is_freeing_ram = True
                return False
        self._promised_ram += need
        return True

    def _take_ram_for_sleep(self, model: Model) -> bool:
        """Whether an awake model may go to sleep now.

        A model without a snapshot moves all of its weights to RAM. If they do not fit, it is
        stopped and needs a cold start. So sleepers that can be restored are stopped to make room.
        """
        if model.sleep_ram > max(self._spare_ram - self._promised_ram, 0):
            restorable = [it for it in self._models if it.has_snapshot and not it.is_changed]
            if self._promised_ram or self._stop_a_sleeper(restorable):
                return False
        self._promised_ram += model.sleep_ram
        return True

    def _stop_a_sleeper(self, among: Sequence[Model]) -> bool:
        """Stop one at a time, and then measure again. Returns whether RAM is about to be freed."""
        sleepers = [it for it in among if it.state in _SLEEPING]
        if sleepers and not self._is_freeing_ram:
            self._move(min(sleepers, key=_cost_of_stopping), "stopped")
            self._is_freeing_ram = True
        return self._is_freeing_ram

    def _evict_next(self, to: State) -> bool:
        """Evict the next candidate, if there is one.

        If that model has drained for a whole time slice and a request still runs on it, begin to
        evict the following candidate too, which may leave sooner.
        """
        victims = self._candidates.copy()
        if to == "stopped":  # spare those that would need a cold start
            victims.sort(key=lambda it: (it.target is None, not it.has_snapshot))
        for victim in victims:
            self._candidates.remove(victim)
            self._evict(victim, to)
            since = victim.draining_since
            if since is None or self._now < since + self._limits.time_slice or not victim.running:
                break
        return bool(victims)

    def _evict(self, model: Model, to: State, at_once: bool = False) -> None:
        """Running requests finish first. Unless `at_once`, a busy model gets its time slice."""
        if model.state == "awake":
            has_time = self._now < model.awake_since + self._limits.time_slice
            if has_time and self._is_busy(model) and not at_once:
                return
            self._plan.draining.add(model.name)
        if model.running:
            return
        if model.must_stop:
            to = "stopped"
        elif model.is_changed and (to == "stopped" or not model.gpus):
            to = "asleep"  # its processes have the only copy of its changes
        elif not model.gpus:
            to = "stopped"  # without a GPU, a sleep would free nothing
        if to == "asleep" and model.must_keep_context:
            to = "standby"
        if to == model.state or model.name in self._moving:
            return
        if model.state == "awake" and to in _SLEEPING and not self._take_ram_for_sleep(model):
            return
        self._move(model, to)

    def _move(self, model: Model, to: State, gpus: tuple[str, ...] | None = None) -> None:
        gpus = model.gpus if gpus is None else gpus
        if model.name not in self._moving and not self._is_blocked(model, to, gpus):
            self._note_move(model, to, gpus)
            self._plan.moves.append(Move(model.name, to, gpus))

    def _is_blocked(self, model: Model, to: State, gpus: tuple[str, ...]) -> bool:
        """Whether a change that is under way on these GPUs keeps this one from beginning."""
        if _needs_gpus_alone(model, to):
            return not self._changing.isdisjoint(gpus)
        return not (self._filling if to == "awake" else self._exclusive).isdisjoint(gpus)

    def _note_move(self, model: Model, to: State, gpus: tuple[str, ...]) -> None:
        self._moving.add(model.name)
        self._changing.update(gpus)
        if _needs_gpus_alone(model, to):
            self._exclusive.update(gpus)
        if _needs_gpus_alone(model, to) or to == "awake":
            self._filling.update(gpus)

    def _on(self, gpu: str) -> Iterator[Model]:
        return (it for it in self._models if gpu in it.gpus)

    def _on_standby(self, gpu: str, besides: Model) -> list[Model]:
        """The models on standby here whose contexts may be freed to make room for `besides`."""
        others = (it for it in self._on(gpu) if it.state == "standby" and it is not besides)
        return [it for it in others if not it.must_keep_context or _may_stop(it, besides)]

    def _can_leave(self, gpu: str, besides: Model) -> list[Model]:
        """The models that could free memory here, including those that are doing so already."""
        awake = [it for it in self._on(gpu) if it.state == "awake" and not it.pinned]
        return awake + self._on_standby(gpu, besides)

    def _wants_to_wake(self, model: Model) -> bool:
        is_wanted = model.pinned or model.waiting_since is not None
        can = not (model.target or model.must_stop) and model.not_before <= self._now
        return is_wanted and can and model.state != "awake" and not model.has_lost_changes

    def _is_busy(self, model: Model) -> bool:
        in_use = model.running > 0 or self._now < model.last_used + _BETWEEN_REQUESTS_SECONDS
        return in_use and not _is_leaving(model)

    def _has_expired(self, model: Model) -> bool:
        is_needed = model.pinned or model.running or model.waiting_since is not None
        return not is_needed and self._now >= model.last_used + self._limits.idle_seconds

    def _eviction_order(self, model: Model) -> tuple[bool, bool, bool, float]:
        """First those that are leaving anyway, then idle ones, then those that drain already."""
        is_busy = self._is_busy(model)
        since = model.awake_since if is_busy else model.last_used
        return model.target is None, is_busy, model.draining_since is None, since


def _needs_gpus_alone(model: Model, to: State) -> bool:
    """Whether no other move may run on the model's GPUs during this one.

    That is so for a start. It is also so for stopping a sleeper, since the gateway wakes a model of
    the kind `command` before it stops it, so that the command can shut down cleanly.
    """
    return model.state == "stopped" or (to == "stopped" and model.state != "awake")


def _is_leaving(model: Model) -> bool:
    return model.target is not None or (model.must_stop and not model.running)


def _may_stop(sleeper: Model, wanted: Model) -> bool:
    """Whether a sleeper that must keep its contexts may be stopped to make room for `wanted`.

    A model of unknown size is first tried beside the contexts, which are small.
    """
    return not sleeper.is_changed and (wanted.size is not None or wanted.needs_empty_gpus)


def _cost_of_stopping(model: Model) -> tuple[bool, bool, bool, float]:
    """Lost changes cost the most, then a delay to waiting requests, then a cold start."""
    is_waited_for = model.waiting_since is not None
    return model.is_changed, is_waited_for, not model.has_snapshot, model.last_used


def _freed_by_sleep(models: Sequence[Model]) -> int:
    return sum(it.freed_by_sleep for it in models)


def _ram_of(model: Model) -> int:
    return _UNMEASURED_RAM * max(model.gpu_count, 1) if model.ram is None else model.ram
