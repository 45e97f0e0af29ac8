"""Decides where each model should be. It reads its arguments, and touches nothing else.

Only one model at a time changes on a GPU, so a plan holds the next step of each swap. The caller
takes those steps, measures again, and asks for a new plan.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from ray_ckpt.fields import PositiveCount, Seconds
from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.sizes import show_size

# On standby a model is asleep with its CUDA context kept. A stopped one is only a snapshot.
State = Literal["awake", "standby", "asleep", "stopped"]

# For two loaders: the one that wakes a model, and the one that its victim starts on standby.
GPU_RESERVE = 2 * CONTEXT_SIZE
RAM_RESERVE = 1 << 30
_UNMEASURED_RAM = 2 << 30
_PAUSE_SECONDS = 0.1  # a client that sends one request after another does not leave a model idle


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    max_awake: PositiveCount | None = None
    idle_seconds: Seconds = 300
    time_slice: Seconds = 5
    max_queue: PositiveCount = 256


class Node(msgspec.Struct, frozen=True):
    """Free memory, in bytes."""

    gpus: dict[str, int]
    ram: int


class Model(msgspec.Struct, kw_only=True, eq=False):
    name: str
    gpu_count: int = 1
    pinned: bool = False

    state: State = "stopped"
    target: State | None = None  # while it changes
    gpus: tuple[str, ...] = ()
    must_stop: bool = False  # it has crashed, or was replaced or removed
    has_snapshot: bool = False
    is_changed: bool = False  # stopping it would lose something, such as new weights
    has_lost_changes: bool = False  # it does not start until an operator says so
    not_before: float = 0  # of its next start

    running: int = 0
    waiting_since: float | None = None
    awake_since: float = 0
    last_used: float = 0
    draining_since: float | None = None

    # As measured, in bytes. The first two are for each of its GPUs.
    size: int | None = None
    context: int | None = None
    ram: int | None = None

    @property
    def held(self) -> int:
        """What it has on each of its GPUs now."""
        if self.state == "standby":
            return self.context or 0
        return (self.size or 0) if self.state == "awake" else 0


class Move(NamedTuple):
    name: str
    to: State
    gpus: tuple[str, ...]


class Plan(msgspec.Struct):
    moves: list[Move] = []
    draining: set[str] = set()  # awake models whose new requests must wait
    refusals: dict[str, str] = {}  # why each of these cannot be woken


class _Space(NamedTuple):
    """What it takes to fit a model on one GPU. The lesser of two is the better choice."""

    busy_victims: int
    is_changing: bool
    victim_count: int
    shortfall: int  # negative where there is memory to spare
    gpu: str
    victims: list[Model]


def plan(models: Sequence[Model], node: Node, limits: Limits, now: float) -> Plan:
    return _Planner(models, node, limits, now).run()


class _Planner:
    def __init__(self, models: Sequence[Model], node: Node, limits: Limits, now: float) -> None:
        self._models, self._node, self._limits, self._now = models, node, limits, now
        self._plan = Plan()
        self._moving = {it.name for it in models if it.target}
        self._changing = {gpu for it in models if it.target for gpu in it.gpus}
        self._claimed: set[str] = set()  # GPUs, by a model that has waited longer
        # Each awake model can yield to one other, so a victim leaves this list.
        self._candidates = sorted(
            (it for it in models if it.state == "awake" and (_is_leaving(it) or not it.pinned)),
            key=self._eviction_order,
        )
        awake = sum("awake" in (it.state, it.target) for it in models)
        self._slots = (limits.max_awake or len(models)) - awake
        starting = [it for it in models if it.state == "stopped" and it.target]
        self._ram = node.ram - RAM_RESERVE
        self._promised_ram = sum(map(_ram_of, starting))
        self._ram_is_coming = any(it.target == "stopped" for it in models)

    def run(self) -> Plan:
        for model in self._models:
            if model.must_stop and model.state != "stopped":
                self._evict(model, "stopped", at_once=True)
        while self._slots < 0 and self._candidates:  # max_awake was lowered
            self._evict(self._candidates.pop(0), "standby")
            self._slots += 1
        wanted = filter(self._wants_to_wake, self._models)
        for model in sorted(wanted, key=lambda it: (not it.pinned, it.waiting_since or 0)):
            self._wake(model)
        for model in self._models:
            if model.state in ("awake", "standby") and self._has_expired(model):
                self._evict(model, "asleep")
        if self._ram < 0:
            self._stop_a_sleeper(even_if_changed=True)
        return self._plan

    def _wake(self, model: Model) -> None:
        if self._refuse(model, self._too_few_places(model)):
            return
        spaces = self._place(model)
        if spaces is None:
            return
        gpus = tuple(space.gpu for space in spaces)
        self._claimed.update(gpus)
        victims = list(dict.fromkeys(it for space in spaces for it in space.victims))
        for victim in victims:
            self._candidates.remove(victim)
        has_slot = bool(victims) or self._take_slot()
        if self._changing.intersection(gpus):
            # The free memory is about to differ. Begin no more drains, and end none.
            self._plan.draining.update(it.name for it in victims if it.draining_since is not None)
        elif crowded := [space for space in spaces if space.victims or space.shortfall > 0]:
            if not [space for space in crowded if self._clear(model, space)] and has_slot:
                self._start(model, gpus)  # nothing more can be freed, so try
        elif has_slot:
            self._start(model, gpus)

    def _start(self, model: Model, gpus: tuple[str, ...]) -> None:
        if model.state != "stopped" or self._take_ram(model):
            self._move(model, "awake", gpus)

    def _too_few_places(self, model: Model) -> str | None:
        pins = [it.name for it in self._models if it.pinned and it is not model]
        if len(pins) >= (self._limits.max_awake or len(self._models)):
            return f"max_awake is taken up by pinned models ({', '.join(pins)}). Raise it."
        if 0 < len(self._node.gpus) < model.gpu_count:
            return f"it takes {model.gpu_count} GPUs, and {len(self._node.gpus)} are visible."
        return None

    def _place(self, model: Model) -> list[_Space] | None:
        """Its GPUs, or None if it has none for now."""
        count = model.gpu_count if self._node.gpus else 0
        most = {gpu: self._most_free(gpu) for gpu in self._node.gpus} if count else {}
        possible = [gpu for gpu in most if most[gpu] >= (model.size or 0)]
        if len(possible) < count:
            if not self._changing:
                self._refuse(
                    model,
                    f"it needs {show_size(model.size or 0)} of GPU memory, and pinned models and "
                    f"other programs leave {show_size(sorted(most.values())[-count])}.",
                )
            return None
        spaces = sorted(self._space(model, gpu) for gpu in possible if gpu not in self._claimed)
        best = spaces[:count] if len(spaces) >= count else None
        if model.state == "stopped" or not model.gpus:
            return best if model.state == "stopped" else []
        own = [space for gpu in model.gpus for space in spaces if space.gpu == gpu]
        is_blocked = len(own) < count or any(space.busy_victims for space in own)
        is_free = best and not any(it.busy_victims or it.is_changing for it in best)
        must_move = bool(set(model.gpus) - set(possible))
        if model.is_changed:
            if must_move and not self._changing:
                self._refuse(model, "its GPU is taken, and moving it would lose its changes.")
        elif must_move or (is_blocked and is_free and model.has_snapshot):
            self._move(model, "stopped")  # a sleeper is bound to its GPUs, and a snapshot is not
            return None
        return own if len(own) == count else None

    def _most_free(self, gpu: str) -> int:
        movable = (it for it in self._on(gpu) if not (it.pinned and it.state == "awake"))
        # A standby's loader starts after its context has been measured.
        loaders = sum(CONTEXT_SIZE for it in self._on(gpu) if it.state == "standby")
        return self._node.gpus[gpu] + sum(it.held for it in movable) + loaders

    def _space(self, model: Model, gpu: str) -> _Space:
        free = self._node.gpus[gpu]
        victims = [it for it in self._candidates if gpu in it.gpus]
        contexts = sum(it.held for it in self._on(gpu) if it.state == "standby" and it is not model)
        if model.size is None:
            # Servers size their KV cache by the free memory, so a first start gets all of it.
            shortfall = contexts + sum(it.held for it in self._yielding(gpu)) or -free
        else:
            shortfall = model.size - model.held + GPU_RESERVE - free
            for spared in reversed(victims.copy()):
                if contexts + sum(it.held for it in victims if it is not spared) >= shortfall:
                    victims.remove(spared)
        busy = sum(map(self._is_busy, victims))
        return _Space(busy, gpu in self._changing, len(victims), shortfall, gpu, victims)

    def _clear(self, model: Model, space: _Space) -> bool:
        """Free memory on a GPU, keeping the contexts that fit. False if there is none to free."""
        others = (it for it in self._on(space.gpu) if it.state == "standby" and it is not model)
        sleepers = sorted(others, key=lambda it: it.last_used)
        # A context that was never measured is kept. The next plan releases it if it is too large.
        missing = space.shortfall - sum(it.held - (it.context or 0) for it in space.victims)
        keep = model.size is not None and missing <= sum(it.held for it in sleepers)
        for victim in space.victims:
            self._evict(victim, "standby" if keep else "asleep")
        if missing > 0 and sleepers:
            self._move(sleepers[0], "asleep")
        return bool(sleepers or self._yielding(space.gpu))

    def _take_slot(self) -> bool:
        if self._slots > 0:
            self._slots -= 1
            return True
        self._evict_next("standby")
        return False

    def _take_ram(self, model: Model) -> bool:
        """If no more can be freed, the model is started all the same, and may fail."""
        need = _ram_of(model)
        if need > self._ram - self._promised_ram:
            if self._promised_ram or self._stop_a_sleeper(even_if_changed=False):
                return False
            # What it takes is a guess until it has run, and no reason to end a model that serves.
            if model.ram is not None and self._evict_next("stopped"):
                self._ram_is_coming = True
                return False
        self._promised_ram += need
        return True

    def _stop_a_sleeper(self, even_if_changed: bool) -> bool:
        """One at a time: only a new measurement shows what that has freed."""
        sleepers = [it for it in self._models if it.state in ("standby", "asleep")]
        sleepers = [it for it in sleepers if even_if_changed or not it.is_changed]
        if sleepers and not self._ram_is_coming:
            oldest = min(
                sleepers, key=lambda it: (it.is_changed, it.waiting_since is not None, it.last_used)
            )
            self._move(oldest, "stopped")
            self._ram_is_coming = True
        return self._ram_is_coming

    def _evict_next(self, to: State) -> bool:
        """If one long request holds up a drain, the next model begins to drain too."""
        found = bool(self._candidates)
        while self._candidates:
            self._evict(victim := self._candidates.pop(0), to)
            since = victim.draining_since
            if since is None or self._now < since + self._limits.time_slice or not victim.running:
                break
        return found

    def _evict(self, model: Model, to: State, at_once: bool = False) -> None:
        """No request is cut, and a busy model first has its time slice."""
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
            to = "stopped"
        self._move(model, to)

    def _move(self, model: Model, to: State, gpus: tuple[str, ...] | None = None) -> None:
        gpus = model.gpus if gpus is None else gpus
        if model.name not in self._moving and not self._changing.intersection(gpus):
            self._moving.add(model.name)
            self._changing.update(gpus)
            self._plan.moves.append(Move(model.name, to, gpus))

    def _refuse(self, model: Model, reason: str | None) -> bool:
        if reason:
            self._plan.refusals[model.name] = reason
        return bool(reason)

    def _on(self, gpu: str) -> Iterator[Model]:
        return (it for it in self._models if gpu in it.gpus)

    def _yielding(self, gpu: str) -> list[Model]:
        """The awake models that can make room, also those that do so for another already."""
        return [it for it in self._on(gpu) if it.state == "awake" and not it.pinned]

    def _wants_to_wake(self, model: Model) -> bool:
        is_wanted = model.pinned or model.waiting_since is not None
        can = not (model.target or model.must_stop) and model.not_before <= self._now
        return is_wanted and can and model.state != "awake" and not model.has_lost_changes

    def _is_busy(self, model: Model) -> bool:
        in_use = model.running > 0 or self._now < model.last_used + _PAUSE_SECONDS
        return in_use and not _is_leaving(model)

    def _has_expired(self, model: Model) -> bool:
        is_needed = model.pinned or model.running or model.waiting_since is not None
        return not is_needed and self._now >= model.last_used + self._limits.idle_seconds

    def _eviction_order(self, model: Model) -> tuple[bool, bool, bool, float]:
        is_busy = self._is_busy(model)
        since = model.awake_since if is_busy else model.last_used
        return model.target is None, is_busy, model.draining_since is None, since


def _is_leaving(model: Model) -> bool:
    return model.target is not None or (model.must_stop and not model.running)


def _ram_of(model: Model) -> int:
    return _UNMEASURED_RAM if model.ram is None else model.ram
