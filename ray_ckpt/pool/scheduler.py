"""Admits requests to awake models, and carries out the policy's plans on threads."""

import itertools
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic

from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.pool import meter, outcomes, policy
from ray_ckpt.pool.errors import Blocked, QueueFull, Replaced, Unavailable, UnknownModel
from ray_ckpt.pool.lease import Lease
from ray_ckpt.pool.member import M, Member, Recipe
from ray_ckpt.pool.moves import Move
from ray_ckpt.pool.record import ModelRecord
from ray_ckpt.pool.spread import Outlook
from ray_ckpt.pool.state import WITH_CONTEXT, Limits, Node
from ray_ckpt.pool.status import Gpu, NodeStatus, Status
from ray_ckpt.threads import Group

log = logging.getLogger("ray_ckpt")

# The time between two plans when nothing happens.
_CONTENDED_SECONDS = 0.05  # while requests wait, a model drains, or one may need a sleeper's room
_QUIET_SECONDS = 0.5
_MEASURE_SECONDS = 0.5  # between two questions to a model whose KV cache may be growing
_CLOSED = "The pool is closed."


class Scheduler(Generic[M]):
    """Any thread may call it. No method but `close` and `status` waits for anything slow."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._meter = meter.Meter()
        self._node: Node | None = None  # as it was measured for the latest plan
        self._records: dict[str, ModelRecord[M]] = {}
        self._lock = threading.Lock()
        self._replan = threading.Event()
        self._moves_done = 0
        self._retirements = itertools.count(1)
        self._is_closed = False
        self._is_contended = False
        self._threads = Group("ray-ckpt-pool", on_error=self._broke)
        self._threads.spawn(self._run)

    def put(
        self,
        name: str,
        recipe: Recipe[M],
        pinned: bool,
        size_hint: int | float | None = None,
        is_extra: bool = False,
    ) -> None:
        """Add a model, or replace it once its running requests have finished.

        `size_hint` is what it will take of each GPU, in bytes or as a share. With it, the model's
        first start leaves others awake if they fit. An extra model does not count for max_awake.
        """
        with self._lock:
            record = self._records.setdefault(name, ModelRecord(name, recipe))
            if record.recipe != recipe:
                record.replace(recipe)
            record.model.pinned = pinned
            record.model.is_extra = is_extra
            record.size_hint = size_hint
        self._replan.set()

    def __contains__(self, name: str) -> bool:
        with self._lock:
            return name in self._records and self._records[name].recipe is not None

    def is_working(self, name: str) -> bool:
        """Whether the model has been awake as it is now defined, and has not failed since."""
        with self._lock:
            record = self._find(name)
            has_failed = record.failures_in_a_row or record.model.has_lost_changes
            return record.has_served and not has_failed

    def promote(self, extra: str, name: str) -> None:
        """Let an extra model take over from `name`, which ends once its requests have finished."""
        with self._lock:
            old = self._find(name)
            new = self._find(extra)
            del self._records[extra]
            old.note_changes()
            if old.model.is_changed or old.model.has_lost_changes:
                # The loss of its changes must fail its requests until a restart, so its record
                # stays under the name, and the extra model is the one that ends.
                old.replace(new.recipe)
                retired = new
            else:
                new.take_over_from(old)
                self._records[name] = new
                retired = old
            old.turn_away(Replaced(f"The model {name} was replaced."))
            retired.model.name = f"{name} (retired {next(self._retirements)})"
            retired.model.is_extra = True
            retired.model.pinned = False
            retired.replace(None)
            self._records[retired.model.name] = retired
        self._replan.set()

    def remove(self, name: str) -> None:
        with self._lock:
            record = self._find(name)
            record.model.pinned = False
            record.replace(None)
            record.turn_away(UnknownModel(f"The model {name} was removed."))
        self._replan.set()

    def restart(self, name: str) -> None:
        """Stop a model once its running requests have finished, and let it lose its changes."""
        with self._lock:
            self._find(name).restart()
        self._replan.set()

    def ask_to_sleep(self, name: str, is_wanted: bool = True) -> None:
        """Make a model leave the GPU once its running requests have finished, or take that back."""
        with self._lock:
            record = self._find(name)
            record.model.must_sleep = is_wanted
            is_starting = record.model.state == "stopped" and record.model.target
            if is_wanted and is_starting and not record.queued:
                record.give_up_start()
            record.note_sleep()
        self._replan.set()

    def is_asked_to_sleep(self, name: str) -> bool:
        with self._lock:
            return self._find(name).model.must_sleep

    def use(self, name: str, is_passive: bool = False) -> Lease[M]:
        """A passive lease wakes no model and prolongs no turn. If it would wait, it raises."""
        return Lease(self, name, is_passive)

    def enter(self, name: str, ticket: Future[M], is_passive: bool) -> ModelRecord[M]:
        with self._lock:
            if self._is_closed:
                raise Unavailable(_CLOSED)
            record = self._find(name)
            if record.admits():
                record.admit(ticket, is_passive)
                if record.model.unbacked and record.model.running == 1:
                    self._replan.set()  # its KV cache may begin to grow
                return record
            if is_passive:
                raise Unavailable(f"The model {name} is not awake.")
            if record.queued >= self.limits.max_queue:
                raise QueueFull(
                    f"{record.queued} requests are waiting for {name}.", fix="Try again later."
                )
            record.enqueue(ticket)
            if record.queued == 1:
                self._replan.set()
            return record

    def leave(self, record: ModelRecord[M], ticket: Future[M], is_passive: bool) -> None:
        with self._lock:
            record.leave(ticket, is_passive)
            if self._is_contended and not record.model.running:
                self._replan.set()

    def status(self) -> list[Status]:
        with self._lock:
            rows = [(it.status(), it.member) for it in self._records.values() if it.recipe]
        for (row, _), size in zip(rows, meter.ram_of(it for _, it in rows), strict=True):
            row.host_bytes += size
        return [row for row, _ in rows]

    def node_status(self, timeline_seconds: float) -> NodeStatus:
        """The GPUs, and the periods of each model that reach into the last `timeline_seconds`."""
        now = time.time()
        with self._lock:
            node = self._node or Node({}, {}, 0)
            gpus = [Gpu(it, node.gpu_capacity[it], free) for it, free in node.gpu_free.items()]
            status = NodeStatus(time=now, gpus=gpus)
            for name, record in self._records.items() if timeline_seconds else ():
                if record.recipe:
                    earlier = sum(it.since < now - timeline_seconds for it in record.timeline)
                    status.timeline[name] = list(record.timeline)[max(earlier - 1, 0) :]
        return status

    def outlooks(self) -> dict[str, Outlook]:
        """What a request for each model would find here. It is empty until the first plan."""
        with self._lock:
            if self._node is None:
                return {}
            models = [record.model for record in self._records.values()]
            return policy.outlooks(models, self._node, self.limits, time.monotonic())

    def close(self) -> None:
        """End every model. Requests that wait or run fail."""
        self._shut(_CLOSED)
        self._threads.wait()
        with self._lock:
            records, self._records = self._records, {}
        # Stopping a sleeping model may wake it first, so that its server can shut down cleanly.
        # That takes GPU memory, so stop the sleeping models after the others have left the GPU.
        sleepers = []
        for record in records.values():
            if record.member and record.model.gpus and record.model.state != "awake":
                sleepers.append(record.member)
            elif record.member:
                self._threads.spawn(_stop, record.member)
        self._threads.wait()
        for member in sleepers:
            _stop(member)

    def _shut(self, reason: str) -> None:
        with self._lock:
            self._is_closed = True
            for record in self._records.values():
                record.turn_away(Unavailable(reason))
                record.interrupt_start()
        self._replan.set()

    def _broke(self, error: BaseException) -> None:
        log.critical("The pool has failed.", exc_info=error)
        self._shut(f"The pool has failed: {error!r}")

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def _find(self, name: str) -> ModelRecord[M]:
        if not (record := self._records.get(name)) or not record.recipe:
            raise UnknownModel(f"There is no model {name!r} in the pool.")
        return record

    def _run(self) -> None:
        while True:
            self._replan.clear()
            moves_done = self._moves_done
            node = self._meter.node()
            with self._lock:
                if self._is_closed:
                    return
                if moves_done != self._moves_done:
                    continue  # a move has ended since, so the free memory may be out of date
                self._node = node
                self._follow_plan(node)
                models = [record.model for record in self._records.values()]
                is_growing = any(it.unbacked and it.running for it in models)
                is_waiting = any(it.waiting_since or it.draining_since for it in models)
                can_give_way = any(it.state in WITH_CONTEXT for it in models)
                self._is_contended = is_waiting or (is_growing and can_give_way)
            self._replan.wait(_CONTENDED_SECONDS if self._is_contended else _QUIET_SECONDS)

    def _follow_plan(self, node: Node) -> None:
        for name, record in list(self._records.items()):
            record.check_for_crash()
            record.note_changes()
            record.note_sleep()
            record.use_size_hint(max(node.gpu_capacity.values(), default=0))
            if not (record.recipe or record.member or record.model.has_lost_changes):
                del self._records[name]
        models = [record.model for record in self._records.values()]
        now = time.monotonic()
        plan = policy.plan(models, node, self.limits, now)
        for name, reason in plan.refusals.items():
            record = self._records[name]
            record.fail(reason)
            # The model may fit in less memory than it last used. So now and then forget its size,
            # which makes the policy clear a GPU and try it there.
            if record.failures_in_a_row % 4 == 0:
                record.model.size = None
        for name in plan.blocked:
            self._refuse_if_overdue(self._records[name], now)
        for name in plan.abandoned:
            log.warning("The start of %s is given up, since only other models are wanted.", name)
            self._records[name].give_up_start()
        for move in plan.moves:
            record = self._records[move.name]
            record.model.target = move.to
            record.model.gpus = move.gpus
            if record.recipe and not record.member:
                record.member = record.recipe.make()
            assert record.member is not None
            self._threads.spawn(self._move, record, record.member, move)
        for record in self._records.values():
            is_draining = record.model.name in plan.draining
            record.model.draining_since = (
                (record.model.draining_since or now) if is_draining else None
            )
            is_held = record.model.name in plan.held
            record.model.is_in_the_way = is_draining or is_held or record.has_resumed_requests(now)
            self._measure_if_growing(record, now)
            record.admit_waiting()
            record.note_period()

    def _measure_if_growing(self, record: ModelRecord[M], now: float) -> None:
        model = record.model
        was_used = model.running or model.last_used > record.measured_at
        is_due = now >= record.measured_at + _MEASURE_SECONDS and not record.calling.locked()
        if model.state == "awake" and not model.target and model.unbacked and was_used and is_due:
            record.measured_at = now
            assert record.member is not None
            self._threads.spawn(self._measure, record, record.member)

    def _measure(self, record: ModelRecord[M], member: M) -> None:
        with record.calling, suppress(Exception):  # a crash is noticed elsewhere
            unbacked = member.sizes().unbacked
            with self._lock:
                if record.member is member:
                    record.model.unbacked = unbacked

    def _sleep_plan(self, move: Move, has_requests: bool) -> SleepPlan:
        return SleepPlan(
            keeps=move.keeps,
            gives_up_context=move.to == "asleep",
            repeats=True,
            has_lazy_cache=self.limits.keep_resident,
            conversation_ram=self.limits.conversation_ram,
            pauses_generation=has_requests,
        )

    def _refuse_if_overdue(self, record: ModelRecord[M], now: float) -> None:
        since = record.model.waiting_since
        if since is not None and now >= since + self.limits.max_wait:
            error = Blocked(
                f"{record.model.name} has not been able to wake for {self.limits.max_wait:g} s, "
                "the gateway's max_wait, because a long request keeps another model in its place.",
                fix="Try again later.",
            )
            log.warning("%s", error.problem)
            record.turn_away(error)

    def _move(self, record: ModelRecord[M], member: M, move: Move) -> None:
        with record.calling:
            self._move_alone(record, member, move)

    def _move_alone(self, record: ModelRecord[M], member: M, move: Move) -> None:
        model = record.model
        began = time.monotonic()
        was = model.state
        reached = move.to
        info = failure = sizes = None
        try:
            if move.to == "awake" and was == "stopped":
                info = member.start(self._meter.environment(move.gpus))
            elif move.to == "awake":
                member.wake()
            elif move.to != "stopped":
                member.sleep(self._sleep_plan(move, has_requests=model.running > 0))
            if move.gpus and move.to != "stopped":
                sizes = member.sizes()
                reached = outcomes.state_after_move(move, sizes)
        except Exception as error:
            failure = error
            reached = outcomes.state_after_failure(model, move, error)
        ram = meter.ram_of([member])[0] if info else model.ram
        if reached == "stopped":
            _stop(member)
        with self._lock:
            model.state = reached
            model.target = None
            model.ram = ram
            if info:
                model.has_snapshot = info.origin != "cold"
            if sizes:
                record.note_sizes(sizes)
            if reached == "stopped":
                record.forget_member()
            if failure:
                if not self._is_closed:
                    models = [it.model for it in self._records.values()]
                    outcomes.note_failure(record, was, move, failure, models)
            elif reached == "awake":
                outcomes.note_wake(record, info, time.monotonic() - began)
            else:
                log.info("%s is %s after %.2f s", model.name, reached, time.monotonic() - began)
            record.allow_start_if_stopped()
            record.note_waiting()
            record.note_period()
            self._moves_done += 1
        self._replan.set()


def _stop(member: Member) -> None:
    try:
        member.stop()
    except Exception:  # do not let one model's error shut the whole pool
        log.exception("A model did not stop cleanly.")
