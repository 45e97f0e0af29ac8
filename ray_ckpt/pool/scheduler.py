"""Admits requests to awake models, and carries out the policy's plans on threads."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic

import msgspec

from ray_ckpt.errors import NoRoom
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.pool import meter, policy
from ray_ckpt.pool.entry import Entry
from ray_ckpt.pool.errors import QueueFull, Unavailable, UnknownModel
from ray_ckpt.pool.member import M, Member, Recipe
from ray_ckpt.pool.policy import Limits, Move, Node, State
from ray_ckpt.pool.status import Status
from ray_ckpt.threads import Group

log = logging.getLogger("ray_ckpt")

# Between plans when nothing happens: while requests wait, and otherwise.
_SOON_SECONDS, _LATER_SECONDS = 0.05, 0.5
_CLOSED = "The pool is closed."


class Scheduler(Generic[M]):
    """Any thread may call it. No method but `close` and `status` waits for anything slow."""

    def __init__(self, limits: Limits, on_plan: Callable[[list[str]], None] | None = None) -> None:
        """`on_plan` is told, on the planning thread, which models are awake or waited for."""
        self.limits, self._on_plan = limits, on_plan
        self._meter = meter.Meter()
        self._entries: dict[str, Entry[M]] = {}
        self._lock, self._replan = threading.Lock(), threading.Event()
        self._moves_done, self._is_closed, self._is_contended = 0, False, False
        self._threads = Group("ray-ckpt-pool", on_error=self._broke)
        self._threads.spawn(self._run)

    def put(self, name: str, recipe: Recipe[M], pinned: bool) -> None:
        """Add a model, or replace it once its running requests have finished."""
        with self._lock:
            entry = self._entries.setdefault(name, Entry(name, recipe))
            if entry.recipe != recipe:
                entry.replace(recipe)
            entry.model.pinned = pinned
        self._replan.set()

    def remove(self, name: str) -> None:
        with self._lock:
            entry = self._find(name)
            entry.model.pinned = False
            entry.replace(None)
            entry.turn_away(UnknownModel(f"The model {name} was removed."))
        self._replan.set()

    def restart(self, name: str) -> None:
        """Stop a model once its running requests have finished, and let it lose its changes."""
        with self._lock:
            self._find(name).restart()
        self._replan.set()

    def use(self, name: str, only_if_awake: bool = False) -> "Lease[M]":
        return Lease(self, name, only_if_awake)

    def enter(self, name: str, ticket: Future[M], only_if_awake: bool) -> Entry[M]:
        with self._lock:
            if self._is_closed:
                raise Unavailable(_CLOSED)
            entry = self._find(name)
            if entry.admits():
                entry.admit(ticket)
                return entry
            if only_if_awake:
                raise Unavailable(f"The model {name} is not awake.")
            if entry.queued >= self.limits.max_queue:
                raise QueueFull(f"{entry.queued} requests are waiting for {name}. Try again later.")
            entry.enqueue(ticket)
            if entry.queued == 1:
                self._replan.set()
            return entry

    def leave(self, entry: Entry[M], ticket: Future[M]) -> None:
        with self._lock:
            entry.leave(ticket)
            if self._is_contended and not entry.model.running:
                self._replan.set()

    def status(self) -> list[Status]:
        with self._lock:
            rows = [(_status(it), it.member) for it in self._entries.values() if it.recipe]
        for (row, _), size in zip(rows, meter.ram_of(it for _, it in rows), strict=True):
            row.host_bytes = size
        return [row for row, _ in rows]

    def close(self) -> None:
        """End every model. Requests that wait or run fail."""
        self._shut(_CLOSED)
        self._threads.wait()
        with self._lock:
            entries, self._entries = self._entries, {}
        # A sleeper may wake to save its state, so it stops when the others have left the GPU.
        sleepers = []
        for entry in entries.values():
            if entry.member and entry.model.gpus and entry.model.state != "awake":
                sleepers.append(entry.member)
            elif entry.member:
                self._threads.spawn(_stop, entry.member)
        self._threads.wait()
        for member in sleepers:
            _stop(member)

    def _shut(self, reason: str) -> None:
        with self._lock:
            self._is_closed = True
            for entry in self._entries.values():
                entry.turn_away(Unavailable(reason))
                entry.interrupt_start()
        self._replan.set()

    def _broke(self, error: BaseException) -> None:
        log.critical("The pool has failed.", exc_info=error)
        self._shut(f"The pool has failed: {error!r}")

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def _find(self, name: str) -> Entry[M]:
        if not (entry := self._entries.get(name)) or not entry.recipe:
            raise UnknownModel(f"There is no model {name!r} in the pool.")
        return entry

    def _run(self) -> None:
        while True:
            self._replan.clear()
            moves_done, node = self._moves_done, self._meter.node()
            with self._lock:
                if self._is_closed:
                    return
                if moves_done != self._moves_done:
                    continue  # the measurement may be from before that move ended
                self._follow_plan(node)
                models = [entry.model for entry in self._entries.values()]
                in_use = [it.name for it in models if it.state == "awake" or it.waiting_since]
                self._is_contended = any(it.waiting_since or it.draining_since for it in models)
            if self._on_plan:
                self._on_plan(in_use)
            self._replan.wait(_SOON_SECONDS if self._is_contended else _LATER_SECONDS)

    def _follow_plan(self, node: Node) -> None:
        for name, entry in list(self._entries.items()):
            entry.check_for_crash()
            entry.note_changes()
            if not (entry.recipe or entry.member or entry.model.has_lost_changes):
                del self._entries[name]
        models, now = [entry.model for entry in self._entries.values()], time.monotonic()
        plan = policy.plan(models, node, self.limits, now)
        for name, reason in plan.refusals.items():
            entry = self._entries[name]
            entry.fail(reason, NoRoom.cause)
            if entry.failures_in_a_row % 4 == 0:  # another program may have spoilt the measurement
                entry.model.size = None
        for move in plan.moves:
            entry = self._entries[move.name]
            entry.model.target, entry.model.gpus = move.to, move.gpus
            if entry.recipe and not entry.member:
                entry.member = entry.recipe.make()
            assert entry.member is not None
            self._threads.spawn(self._move, entry, entry.member, move)
        for entry in self._entries.values():
            is_draining = entry.model.name in plan.draining
            entry.model.draining_since = (
                (entry.model.draining_since or now) if is_draining else None
            )
            entry.admit_waiting()

    def _move(self, entry: Entry[M], member: M, move: Move) -> None:
        model, began, before = entry.model, time.monotonic(), self._meter.free()
        reached: State = move.to
        info, failure = None, None
        try:
            if move.to == "awake" and model.state == "stopped":
                info = member.start(self._meter.environment(move.gpus))
            elif move.to == "awake":
                member.resume()
            elif move.to != "stopped":
                member.suspend(keep_context=move.to == "standby")
        except Exception as error:
            failure = error
            # A wake that lacked memory has lost nothing. Any other failure may leave it unusable.
            is_intact = move.to == "awake" and isinstance(error, NoRoom)
            reached = model.state if is_intact else "stopped"
        ram = meter.ram_of([member])[0] if info else model.ram
        if reached == "stopped":
            _stop(member)
        after = self._meter.free()
        with self._lock:
            if not (failure or model.must_stop) or reached == "awake":
                meter.learn(model, reached, before, after)
            was, model.state, model.target, model.ram = model.state, reached, None, ram
            if reached == "stopped":
                entry.forget_member()
            if failure:
                self._failed(entry, was, move.to, failure)
            elif reached == "awake":
                _woke(entry, info, time.monotonic() - began)
            else:
                log.info("%s is %s after %.2f s", model.name, reached, time.monotonic() - began)
            entry.settle()
            self._moves_done += 1
        self._replan.set()

    def _failed(self, entry: Entry[M], was: State, wanted: State, error: Exception) -> None:
        model, reason = entry.model, str(error) or repr(error)
        if self._is_closed or model.must_stop:
            return
        if model.has_lost_changes:
            log.warning("%s could not become %s, and was stopped: %s", model.name, wanted, reason)
        elif wanted != "awake":
            log.warning("%s could not sleep, and was stopped: %s", model.name, reason)
        elif model.size is not None and (was == "stopped" or isinstance(error, NoRoom)):
            log.warning("%s did not wake. Trying again on an empty GPU: %s", model.name, reason)
            model.size = None
        elif was == "stopped" or isinstance(error, NoRoom):
            entry.fail(reason, getattr(error, "cause", "error"))
        else:
            log.warning("%s did not wake, and is started anew: %s", model.name, reason)


class Lease(Generic[M]):
    """Keeps a model awake, under `with` or `async with`. Entering waits until it is."""

    def __init__(self, scheduler: Scheduler[M], name: str, only_if_awake: bool) -> None:
        self._scheduler, self._name = scheduler, name
        self._only_if_awake = only_if_awake
        self._ticket: Future[M] = Future()
        self._ticket.set_running_or_notify_cancel()  # only the scheduler may complete it

    def __enter__(self) -> M:
        self._entry = self._scheduler.enter(self._name, self._ticket, self._only_if_awake)
        try:
            return self._ticket.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._scheduler.leave(self._entry, self._ticket)

    async def __aenter__(self) -> M:
        ticket = self._ticket
        self._entry = self._scheduler.enter(self._name, ticket, self._only_if_awake)
        try:
            return ticket.result() if ticket.done() else await asyncio.wrap_future(ticket)
        except BaseException:
            self.__exit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def _stop(member: Member) -> None:
    try:
        member.stop()
    except Exception:  # it must not take the other models along
        log.exception("A model did not stop cleanly.")


def _woke(entry: Entry[M], info: CheckpointInfo | None, seconds: float) -> None:
    model, report = entry.model, entry.report
    model.awake_since = model.last_used = time.monotonic()
    model.draining_since = None
    report.wakes, report.last_wake_seconds = report.wakes + 1, seconds
    if info:
        model.has_snapshot, report.origin = info.origin != "cold", info.origin
        report.problem = None if model.has_snapshot else f"It has no snapshot: {info.reason}"
    log.info("%s is awake after %.2f s", model.name, seconds)
    entry.succeeded()
    entry.admit_waiting()  # before the next plan, or they could lose their turn


def _status(entry: Entry[M]) -> Status:
    model = entry.model
    return msgspec.structs.replace(
        entry.report,
        state=model.state,
        target=model.target,
        pinned=model.pinned,
        changed=model.is_changed,
        needs_restart=model.has_lost_changes,
        gpus=model.gpus,
        gpu_bytes=model.held * len(model.gpus),
        running=model.running,
        queued=entry.queued,
    )
