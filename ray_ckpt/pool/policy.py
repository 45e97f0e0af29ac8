"""Decides where each model should be. It is a pure function of its arguments.

Waking one model may first need others, its "victims", to go to sleep. A plan contains only the next
step of each such swap. The caller takes those steps, measures the free memory again, and asks for a
new plan. placement.py works out where a model fits, and moves.py which steps may run at once.

A model that must keep its CUDA contexts never goes further than standby. Only stopping it frees
them, which is the last resort, since it then needs a cold start.

A victim first becomes resident if it can, and residents.py then takes from it what is needed. If it
can pause its requests, it does so when its time slice is over. It then waits for its next turn.

A model that cannot is "held" while one of its requests has been running for longer than max_wait.
That request may never end, so a held model is not drained. It goes on serving, and those who need
its place are "blocked".
"""

from collections.abc import Sequence

import msgspec

from ray_ckpt.errors import NoRoom
from ray_ckpt.gpu.sleep_plan import EVERYTHING
from ray_ckpt.pool import residents
from ray_ckpt.pool.moves import Move, Moves
from ray_ckpt.pool.placement import Gpus, Placement, freed_by_sleep
from ray_ckpt.pool.ram import RamBudget, cost_of_stopping, needed_to_start
from ray_ckpt.pool.spread import IN_USE_SECONDS, Outlook
from ray_ckpt.pool.state import SLEEPING, WITH_CONTEXT, Limits, Model, Node, State

# A model still counts as busy this long after a request, since its client may send the next one.
_BETWEEN_REQUESTS_SECONDS = 0.1
_LAST_TOKENS_SECONDS = 0.1  # after a time slice, requests have this long to finish without a pause


class Plan(msgspec.Struct):
    moves: list[Move] = []
    draining: set[str] = set()  # awake models whose new requests must wait
    refusals: dict[str, NoRoom] = {}  # by name, why a model cannot be woken
    held: set[str] = set()  # held models that would otherwise be draining
    blocked: set[str] = set()  # models that cannot wake because of a held one
    abandoned: set[str] = set()  # starts that no one waits for, and that must give way


def plan(models: Sequence[Model], node: Node, limits: Limits, now: float) -> Plan:
    return _Planner(models, node, limits, now).run()


def outlooks(models: Sequence[Model], node: Node, limits: Limits, now: float) -> dict[str, Outlook]:
    """Foresee what a request for each model would lead to, so that a pool can be chosen for it."""
    planner = _Planner(models, node, limits, now)
    return {model.name: planner.outlook(model) for model in models}


class _Planner:
    def __init__(self, models: Sequence[Model], node: Node, limits: Limits, now: float) -> None:
        self._models = models
        self._node = node
        self._limits = limits
        self._now = now
        self._moves = Moves(models)
        self._gpus = Gpus(models, residents.by_rights(models, node), self._moves, self._is_busy)
        self._plan = Plan(self._moves.added)
        self._claimed: set[str] = set()  # GPUs that a model which has waited longer will get
        # An awake model can make room for only one other, so each victim is taken off this list.
        self._candidates = sorted(
            (it for it in models if it.state == "awake" and (_is_leaving(it) or not it.pinned)),
            key=self._eviction_order,
        )
        awake = sum("awake" in (it.state, it.target) and not it.is_extra for it in models)
        self._free_slots = (limits.max_awake or len(models)) - awake
        self._ram = RamBudget(models, node, self._moves)

    def run(self) -> Plan:
        for model in self._models:
            if model.must_stop and model.state != "stopped":
                self._evict(model, "stopped", at_once=True)
            elif model.must_sleep and model.state in ("awake", *WITH_CONTEXT):
                self._evict(model, "asleep", at_once=True)
        too_many = max(-self._free_slots, 0)  # if max_awake was lowered
        for model in self._candidates_with_slots()[:too_many]:
            self._candidates.remove(model)
            self._evict(model, "standby")
            self._free_slots += 1
        wanted = filter(self._wants_to_wake, self._models)
        for model in sorted(wanted, key=lambda it: (not it.pinned, it.waiting_since or 0)):
            self._make_room_and_wake(model)
        for model in self._models:
            if model.state in ("awake", *WITH_CONTEXT) and self._has_expired(model):
                self._evict(model, "asleep")
            elif model.state == "stopped" and model.target and self._is_abandoned(model):
                self._plan.abandoned.add(model.name)
            elif self._is_stranded(model):
                self._moves.add(model, "stopped")
        for gpu in {gpu for it in self._models if it.state == "awake" for gpu in it.gpus}:
            self._make_room_to_grow(gpu)
        if self._ram.spare < 0:
            self._ram.stop_a_sleeper(self._models)
        return self._plan

    def outlook(self, model: Model) -> Outlook:
        state = model.state
        if model.must_stop:
            state = "stopped"
        elif model.target and model.target != "awake":
            state = model.target
        elif state == "awake" and model.draining_since is not None:
            state = "standby"
        has_room = "awake" in (model.state, model.target)
        victims = [] if has_room else self._victims_of(model)
        return Outlook(
            state=state,
            is_waking=model.target == "awake",
            is_in_use=model.state == "awake" and self._now < model.last_used + IN_USE_SECONDS,
            is_failing=victims is None or self._now < model.not_before,
            victims=tuple(it.name for it in victims or ()),
        )

    def _victims_of(self, model: Model) -> list[Model] | None:
        """The models that a wake would evict, or None if it would be refused."""
        if self._why_it_can_never_wake(model):
            return None
        victims: list[Model] = []
        if model.gpu_count and self._node.gpu_free:
            possible = self._gpus.possible(model)
            if isinstance(possible, NoRoom):
                return None
            placements = {it: self._gpus.placement(model, it, self._candidates) for it in possible}
            best = self._gpus.best(model, possible, placements) or []
            victims = list(dict.fromkeys(it for each in best for it in each.victims))
        return victims or (self._candidates[:1] if self._free_slots <= 0 else [])

    def _make_room_and_wake(self, model: Model) -> None:
        if reason := self._why_it_can_never_wake(model):
            self._plan.refusals[model.name] = reason
            return
        placements = self._place(model)
        if placements is None:
            return
        victims = list(dict.fromkeys(it for each in placements for it in each.victims))
        if held := self._held_in_the_way(model, victims):
            self._plan.held.update(it.name for it in held)
            self._plan.blocked.add(model.name)
            return
        gpus = tuple(placement.gpu for placement in placements)
        self._claimed.update(gpus)
        for victim in victims:
            self._candidates.remove(victim)
        has_slot = bool(victims) or model.is_extra or self._take_slot()
        crowded = [it for it in placements if it.victims or it.shortfall > 0]
        is_unsettled = crowded and not self._moves.changing.isdisjoint(gpus)
        if is_unsettled or self._moves.is_blocked(model, "awake", gpus):
            # The free memory is about to change, so begin no new drain and end none.
            self._plan.draining.update(it.name for it in victims if it.draining_since is not None)
            return
        # If nothing more can be freed, try it even though it seems not to fit.
        clearing = [placement for placement in crowded if self._free_memory(model, placement)]
        if self._gpus.is_excluded(model, gpus):
            return
        if not has_slot or not all(self._can_overlap(model, it) for it in clearing):
            return
        needs = {
            gpu: residents.needed_to_wake(model, self._models, self._node, gpu) for gpu in gpus
        }
        if any(residents.missing_bytes(self._node, it.gpu, needs[it.gpu]) > 0 for it in clearing):
            return  # its victims must become resident before we choose which residents shrink
        if sum(self._shrink_residents(gpu, need, model) for gpu, need in needs.items()):
            return
        if model.state != "stopped" or self._take_ram(model):
            self._moves.add(model, "awake", gpus)

    def _can_overlap(self, model: Model, placement: Placement) -> bool:
        """Whether a sleeper may wake while its victims are still becoming resident.

        That needs victims which are idle, and whose KV caches have memory only where it is in use.
        They then have no memory to move. With max_awake, the overlap could exceed that limit.
        """
        victims = placement.victims
        leaving = {move.name for move in self._moves.added if move.to == "resident"}
        are_quiet = all(it.name in leaving and it.unbacked and not it.running for it in victims)
        has_room = placement.shortfall <= sum(it.on_gpu - it.context for it in victims)
        return are_quiet and has_room and model.state in SLEEPING and not self._limits.max_awake

    def _make_room_to_grow(self, gpu: str) -> None:
        """Keep memory free for the awake models' KV caches: from residents, then from contexts."""
        sleepers = (it for it in self._models if it.state in SLEEPING and gpu in it.gpus)
        if self._shrink_residents(gpu, 0) or any(it.name in self._moves.moving for it in sleepers):
            return
        if sleeper := residents.context_in_the_way(self._models, self._node, gpu):
            self._moves.add(sleeper, "asleep")

    def _shrink_residents(self, gpu: str, needed: int, besides: Model | None = None) -> bool:
        """Returns whether residents are in the way of `needed` bytes, and must give some up."""
        found = residents.to_shrink(self._models, self._node, gpu, needed, besides)
        for model, keeps in found:
            if model.name not in self._moves.moving and self._ram.take_for_sleep(model):
                self._moves.add(model, "resident" if keeps else "standby", keeps=keeps)
        return bool(found)

    def _held_in_the_way(self, model: Model, victims: list[Model]) -> list[Model]:
        """The held models among its victims, or all of them if it needs the slot of any one."""
        if victims or model.is_extra or self._free_slots > 0:
            return list(filter(self._is_held, victims))
        return self._candidates_if_all_are_held()

    def _candidates_with_slots(self) -> list[Model]:
        return [it for it in self._candidates if not it.is_extra]

    def _candidates_if_all_are_held(self) -> list[Model]:
        candidates = self._candidates_with_slots()
        return candidates if all(map(self._is_held, candidates)) else []

    def _why_it_can_never_wake(self, model: Model) -> NoRoom | None:
        pins = [it.name for it in self._models if it.pinned and it is not model]
        if len(pins) >= (self._limits.max_awake or len(self._models)) and not model.is_extra:
            return NoRoom(
                f"max_awake is taken up by pinned models ({', '.join(pins)}).", fix="Raise it."
            )
        if 0 < len(self._node.gpu_free) < model.gpu_count:
            return NoRoom(
                f"it takes {model.gpu_count} GPUs, and {len(self._node.gpu_free)} are visible.",
                fix="Give the pool more GPUs, or run the model on fewer.",
            )
        return None

    def _place(self, model: Model) -> list[Placement] | None:
        """One placement for each GPU that the model takes, or None if it cannot have them now."""
        count = model.gpu_count if self._node.gpu_free else 0
        if not count or (model.state != "stopped" and not model.gpus):
            return []
        possible = self._gpus.possible(model)
        if isinstance(possible, NoRoom):
            if not self._moves.changing:
                self._plan.refusals[model.name] = possible
            return None
        unclaimed = (gpu for gpu in possible if gpu not in self._claimed)
        placements = {gpu: self._gpus.placement(model, gpu, self._candidates) for gpu in unclaimed}
        best = self._gpus.best(model, possible, placements)
        if model.state == "stopped":
            return best
        # A sleeper can wake only on the GPUs that it had. Its snapshot can be restored on any.
        own = [placements[gpu] for gpu in model.gpus if gpu in placements]
        own_are_busy = len(own) < count or any(it.is_costly for it in own)
        best_are_idle = best and not any(it.is_costly or it.is_changing for it in best)
        must_move = bool(set(model.gpus) - set(possible))
        if model.is_irreplaceable:
            if must_move and not self._moves.changing:
                lost = "changes" if model.is_changed else "paused requests"
                reason = NoRoom(f"its GPU is taken, and moving it would lose its {lost}.")
                self._plan.refusals[model.name] = reason
        elif must_move or (own_are_busy and best_are_idle and model.has_snapshot):
            self._moves.add(model, "stopped")
            return None
        if len(own) < count:
            return None
        return [residents.sparing_contexts(it, model, self._models, self._node) for it in own]

    def _free_memory(self, model: Model, placement: Placement) -> bool:
        """Make room on one GPU, keeping the contexts that fit. False if no model can leave it."""
        victims = placement.victims
        on_standby = self._gpus.on_standby(placement.gpu, model)
        can_sleep_deeper = [it for it in on_standby if not it.must_keep_context]
        missing = placement.shortfall - sum(it.on_gpu - it.context for it in victims)
        # Victims keep their CUDA contexts if the model fits beside those. If a context is larger
        # than reported, the next plan still finds too little memory, and moves its model to asleep.
        can_stand_by = model.size is not None and missing <= freed_by_sleep(on_standby)
        for victim in victims:
            self._evict(victim, "standby" if can_stand_by else "asleep")
        if not can_stand_by:
            missing = placement.shortfall - freed_by_sleep(victims)
        if missing > 0 and can_sleep_deeper:
            # Take only one model off standby, and then measure again. The loader that it kept ready
            # frees its context too, which may be enough.
            oldest = min(can_sleep_deeper, key=lambda it: it.last_used)
            if oldest.state == "standby" or self._ram.take_for_sleep(oldest):
                self._moves.add(oldest, "asleep")
        elif missing > 0 and on_standby and not victims:
            # All others have left, and the memory that was measured since is still too little.
            self._moves.add(min(on_standby, key=cost_of_stopping), "stopped")
        return bool(self._gpus.can_leave(placement.gpu, model))

    def _take_slot(self) -> bool:
        """Whether max_awake allows one more model. If it does not, begin to evict one."""
        if self._free_slots > 0:
            self._free_slots -= 1
            return True
        self._evict_next("standby")
        return False

    def _take_ram(self, model: Model) -> bool:
        """Whether a start may begin now. If no more RAM can be freed, it begins and may fail."""
        need = needed_to_start(model)
        if need > self._ram.spare - self._ram.promised:
            unchanged = [it for it in self._models if not it.is_irreplaceable]
            if self._ram.promised or self._ram.stop_a_sleeper(unchanged):
                return False
            held = self._candidates_if_all_are_held()
            # Do not stop an awake model for one whose RAM use is not measured yet.
            if model.ram is not None and self._evict_next("stopped"):
                if held:
                    self._plan.blocked.add(model.name)
                self._ram.is_being_freed = True
                return False
        self._ram.promised += need
        return True

    def _evict_next(self, to: State) -> bool:
        """Evict the next candidate, if there is one.

        If that model has drained for a whole time slice and a request still runs on it, begin to
        evict the following candidate too, which may leave sooner.
        """
        victims = self._candidates_with_slots()
        if to == "stopped":  # spare those that would need a cold start
            victims.sort(key=lambda it: (it.target is None, self._is_held(it), not it.has_snapshot))
        for victim in victims:
            self._candidates.remove(victim)
            self._evict(victim, to)
            since = victim.draining_since
            if since is None or self._now < since + self._limits.time_slice or not victim.running:
                break
        return bool(victims)

    def _evict(self, model: Model, to: State, at_once: bool = False) -> None:
        """Running requests finish or pause. Unless `at_once`, a busy model gets its time slice."""
        if self._is_held(model):
            self._plan.held.add(model.name)
            return
        if model.state == "awake":
            has_time = self._now < model.awake_since + self._limits.time_slice
            if has_time and self._is_busy(model) and not at_once:
                return
            self._plan.draining.add(model.name)
        if model.running and not (self._may_pause(model, to) or self._must_cut_requests(model)):
            return
        if model.must_stop:
            to = "stopped"
        elif model.is_changed and (to == "stopped" or not model.gpus):
            to = "asleep"  # its processes have the only copy of its changes
        elif not model.gpus:
            to = "stopped"  # without a GPU, a sleep would free nothing
        if to == "asleep" and model.must_keep_context:
            to = "standby"
        if to == model.state or model.name in self._moves.moving:
            return
        moves_to_ram = model.state in ("awake", "resident") and to in SLEEPING
        can_stay = model.can_be_resident and self._limits.keep_resident
        if model.state == "awake" and to == "standby" and can_stay:
            self._moves.add(model, "resident", keeps=EVERYTHING)
        elif not moves_to_ram or self._ram.take_for_sleep(model):
            self._moves.add(model, to)

    def _may_pause(self, model: Model, to: State) -> bool:
        since = model.draining_since
        has_drained = since is not None and self._now >= since + _LAST_TOKENS_SECONDS
        return has_drained and to != "stopped" and self._can_pause(model)

    def _can_pause(self, model: Model) -> bool:
        """Requests are paused only if they will get another turn, which a new pin may prevent."""
        is_leaving = model.must_stop or model.must_sleep or not model.gpus
        is_for_good = any(it.pinned and it.state != "awake" for it in self._models)
        return model.can_pause_generation and not (is_leaving or is_for_good)

    def _is_stranded(self, model: Model) -> bool:
        """Whether its paused requests have waited for max_wait, and it still cannot wake."""
        is_paused = model.state in SLEEPING and model.running > 0
        cannot_wake = model.name in self._plan.blocked or self._now < model.not_before
        can_stop = model.must_stop or not model.is_changed
        return is_paused and cannot_wake and can_stop and self._is_overdue(model.waiting_since)

    def _wants_to_wake(self, model: Model) -> bool:
        is_wanted = model.pinned or model.waiting_since is not None
        is_leaving = (model.must_stop or model.must_sleep) and not model.running
        can = not (model.target or is_leaving) and model.not_before <= self._now
        return is_wanted and can and model.state != "awake" and not model.has_lost_changes

    def _is_busy(self, model: Model) -> bool:
        in_use = model.running > 0 or self._now < model.last_used + _BETWEEN_REQUESTS_SECONDS
        return in_use and not _is_leaving(model)

    def _is_overdue(self, since: float | None) -> bool:
        return since is not None and self._now >= since + self._limits.max_wait

    def _is_held(self, model: Model) -> bool:
        is_overdue = model.state == "awake" and self._is_overdue(model.running_since)
        return is_overdue and not (model.must_stop or self._can_pause(model))

    def _must_cut_requests(self, model: Model) -> bool:
        """A model that was restarted or removed is not waited for beyond max_wait."""
        is_awaited = any(self._is_overdue(it.waiting_since) for it in self._models)
        return model.must_stop and is_awaited and self._is_overdue(model.draining_since)

    def _is_abandoned(self, starting: Model) -> bool:
        """Whether no one waits for this start, and it has kept another model waiting too long."""
        if starting.pinned or starting.must_stop or starting.waiting_since is not None:
            return False
        return any(
            self._is_overdue(it.waiting_since)
            and not (it.target or it.state == "awake" or it.name in self._plan.blocked)
            and (self._free_slots <= 0 or bool(it.gpu_count and starting.gpus))
            for it in self._models
        )

    def _has_expired(self, model: Model) -> bool:
        is_needed = model.pinned or model.running or model.waiting_since is not None
        return not is_needed and self._now >= model.last_used + self._limits.idle_seconds

    def _eviction_order(self, model: Model) -> tuple[bool, bool, bool, bool, float]:
        """First those that are leaving anyway, then idle ones, then those that drain already."""
        is_busy = self._is_busy(model)
        since = model.awake_since if is_busy else model.last_used
        is_staying = model.target is None
        return is_staying, is_busy, self._is_held(model), model.draining_since is None, since


def _is_leaving(model: Model) -> bool:
    return model.target is not None or (model.must_stop and not model.running)
