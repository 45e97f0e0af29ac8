"""A pool's record of one model: its state, its requests and its failures.

Use it only under the scheduler's lock, but for `calling`. Each request is a "ticket": a future that
gets the member once the request is admitted.
"""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Generic

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.pool.errors import ChangesLost, Unavailable
from ray_ckpt.pool.member import M, Recipe
from ray_ckpt.pool.state import SLEEPING, Model
from ray_ckpt.pool.status import Period, Status

log = logging.getLogger("ray_ckpt")

_LONGEST_RETRY_SECONDS = 300
_RESTART_SECONDS = 1  # between the starts of a model that keeps crashing
_GO_ON_SECONDS = 1
_MOST_PERIODS = 2000


class ModelRecord(Generic[M]):
    def __init__(self, name: str, recipe: Recipe[M]) -> None:
        self.model = Model(name=name, gpu_count=recipe.gpus)
        self.recipe: Recipe[M] | None = recipe  # None once the model is removed
        self.member: M | None = None
        self.report = Status(name=name, state="stopped")
        self.saved_in_ram = 0  # the bytes that its sleeps have copied from the GPU to RAM
        self._size_in_ram = 0  # that figure as it was in its last sleep
        # What it is expected to take of each GPU, in bytes or as a share, until that is measured.
        self.size_hint: int | float | None = None
        self.calling = threading.Lock()  # for the one blocking call to the member at a time
        self.measured_at = 0.0  # when its member was last asked for its sizes
        self.has_served = False  # whether it has been awake with its present recipe
        self.timeline: deque[Period] = deque(maxlen=_MOST_PERIODS)
        self._waiting: dict[Future[M], None] = {}  # an ordered set
        self._running: dict[Future[M], float] = {}  # when each was admitted, the oldest first
        self._has_used_hint = False
        self._failure: Unavailable | None = None  # its requests get copies of this error
        self._has_crashed = False
        self._is_replaced = False
        self._given_up: M | None = None  # the member whose changes `restart` has discarded
        self.failures_in_a_row = 0

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def replace(self, recipe: Recipe[M] | None) -> None:
        self.recipe = recipe
        self._is_replaced = True
        self.has_served = False
        self._stop_and_forget_failures()

    def take_over_from(self, old: "ModelRecord[M]") -> None:
        """Take the name, the counts and the timeline of the model that this one replaces."""
        self.model.name = self.report.name = old.model.name
        self.model.is_extra = False
        self.report.requests += old.report.requests
        self.report.wakes += old.report.wakes
        self.report.failures += old.report.failures
        self.timeline = old.timeline.copy()

    def give_up_start(self) -> None:
        self.model.must_stop = True
        self.interrupt_start()

    def restart(self) -> None:
        """Give up any changes, and start anew once the running requests have finished."""
        self._given_up = self.member
        if self.model.has_lost_changes:
            self.report.problem = None
        self.model.has_lost_changes = False
        self._stop_and_forget_failures()

    def _stop_and_forget_failures(self) -> None:
        self.model.must_stop = True
        self.model.not_before = 0
        self.forget_failures()
        self.interrupt_start()
        self.allow_start_if_stopped()

    def note_changes(self) -> None:
        member = self.member
        self.model.is_changed = bool(member and member.changes and member is not self._given_up)

    def forget_member(self) -> None:
        """Call it when the member has stopped. If it had changes, requests fail until a restart."""
        self.note_changes()
        if self.model.is_changed:
            self.model.has_lost_changes = True
            error = self._changes_lost()
            self.report.problem = str(error)
            if not self._has_crashed:  # a crash has been counted already
                self.report.failures += 1
            log.error("%s", error)
            self.turn_away(error)
        self.member = self._given_up = None
        self.model.is_changed = False
        self.model.gpus = ()
        self.model.must_keep_context = False
        self.model.resident = self.model.unbacked = 0
        self.saved_in_ram = 0

    def has_resumed_requests(self, now: float) -> bool:
        """Whether a request that a sleep had paused still runs, and has had time to go on."""
        model = self.model
        is_older = model.running_since is not None and model.running_since < model.awake_since
        return is_older and model.state == "awake" and now > model.awake_since + _GO_ON_SECONDS

    def note_period(self) -> None:
        model = self.model
        is_waking = model.target == "awake"
        has_waiting = model.waiting_since is not None
        period = Period(time.time(), "waking" if is_waking else model.state, has_waiting)
        last = self.timeline[-1] if self.timeline else None
        if not last or (last.state, last.has_waiting) != (period.state, period.has_waiting):
            self.timeline.append(period)

    def note_sleep(self) -> None:
        """A model that was asked to sleep may wake again once it has given up all that it can."""
        model = self.model
        is_lowest = model.state == "standby" and model.must_keep_context
        is_done = not (model.target or model.running)
        if is_done and (is_lowest or model.state in ("asleep", "stopped")):
            model.must_sleep = False

    def use_size_hint(self, capacity: int) -> None:
        """The hint gets one try. If the start fails, the next one has a whole GPU."""
        hint = self.size_hint
        if hint and not (self._has_used_hint or self._is_replaced):
            self._has_used_hint = True
            expected = int(hint * capacity) if isinstance(hint, float) else hint
            self.model.size = self.model.size or expected

    def note_sizes(self, sizes: Sizes) -> None:
        """Call it with the member's report, once the model has its new state."""
        model = self.model
        model.size = sizes.awake
        model.context = sizes.standby
        model.resident = sizes.resident
        model.resident_cache = sizes.resident_cache
        model.unbacked = sizes.unbacked
        model.can_be_resident = sizes.can_be_resident
        model.can_pause_generation = sizes.can_pause_generation
        model.must_keep_context = sizes.must_keep_context
        model.needs_gpus_alone = sizes.needs_gpus_alone
        self.saved_in_ram = sizes.saved_in_ram + sizes.kept_in_ram
        if model.has_snapshot:
            model.sleep_ram = 0  # a sleep saves only what differs from the snapshot
        elif self.saved_in_ram > sizes.kept_in_ram:
            self._size_in_ram = self.saved_in_ram
            model.sleep_ram = 0
        else:
            model.sleep_ram = max(self._size_in_ram - sizes.kept_in_ram, 0)

    def interrupt_start(self) -> None:
        if self.member and self.model.state == "stopped":
            self.member.interrupt()

    def allow_start_if_stopped(self) -> None:
        """If a model that had to stop has done so, allow it to start again."""
        model = self.model
        if model.must_stop and model.state == "stopped" and not model.target:
            if self.recipe and self._is_replaced:
                model.gpu_count = self.recipe.gpus
                model.size = model.ram = None
                model.sleep_ram = self._size_in_ram = 0
                self._has_used_hint = False
            model.must_stop = self._has_crashed = self._is_replaced = False

    def admits(self) -> bool:
        model = self.model
        is_open = model.state == "awake" and not model.target and model.draining_since is None
        return is_open and not self.check_for_crash() and not model.must_stop

    def check_for_crash(self) -> bool:
        model = self.model
        if self._has_crashed or model.target or not self.member:
            return self._has_crashed
        if reason := self.member.why_ended():
            log.error("%s", reason)
            self._count_failure(reason)
            self._has_crashed = model.must_stop = True
            model.not_before = model.awake_since + _RESTART_SECONDS
            self._running.clear()  # these requests fail by themselves, so do not wait for them
            self._count_running()
            self.note_waiting()
        return self._has_crashed

    def enqueue(self, ticket: Future[M]) -> None:
        if self.model.has_lost_changes:
            raise self._changes_lost()
        if self._failure and time.monotonic() < self.model.not_before:
            raise self._unavailable(self._failure)
        self._waiting[ticket] = None
        self.note_waiting()

    def note_waiting(self) -> None:
        """Requests that a sleep has paused wait for the model too."""
        model = self.model
        if self._waiting or (self._running and model.state in SLEEPING):
            model.waiting_since = model.waiting_since or time.monotonic()
        else:
            model.waiting_since = None

    def admit(self, ticket: Future[M], is_passive: bool = False) -> None:
        """A passive request only looks at the model, so it does not count as a use of it."""
        assert self.member is not None
        self._running[ticket] = time.monotonic()
        self._count_running()
        if not is_passive:
            self.report.requests += 1
        ticket.set_result(self.member)

    def admit_waiting(self) -> None:
        if self._waiting and self.admits():
            for ticket in self._take_waiting():
                self.admit(ticket)

    def leave(self, ticket: Future[M], is_passive: bool) -> None:
        if ticket in self._running:
            del self._running[ticket]
            self._count_running()
            if not is_passive:
                self.model.last_used = time.monotonic()
        self._waiting.pop(ticket, None)
        self.note_waiting()

    def forget_failures(self) -> None:
        self._failure = None
        self.failures_in_a_row = 0
        self.model.needs_empty_gpus = False

    def fail(self, reason: CheckpointError) -> None:
        """Fail the model's requests for a time that doubles with each failure in a row."""
        self.failures_in_a_row += 1
        self.model.needs_empty_gpus = False
        seconds = min(2 ** min(self.failures_in_a_row, 10), _LONGEST_RETRY_SECONDS)
        self.model.not_before = time.monotonic() + seconds
        problem = f"The model {self.model.name} is not available: {reason.problem}"
        self._failure = Unavailable(problem, fix=reason.fix)
        self._failure.cause = reason.cause
        self._count_failure(str(reason))
        log.error("%s is not available for the next %d s: %s", self.model.name, seconds, reason)
        self.turn_away(self._unavailable(self._failure))

    def turn_away(self, error: CheckpointError) -> None:
        for ticket in self._take_waiting():
            ticket.set_exception(error)

    def status(self) -> Status:
        model = self.model
        return msgspec.structs.replace(
            self.report,
            state=model.state,
            target=model.target,
            pinned=model.pinned,
            changed=model.is_changed,
            needs_restart=model.has_lost_changes,
            failing=self.failures_in_a_row > 0,
            gpus=model.gpus,
            gpu_bytes=model.allocated * len(model.gpus),
            must_keep_context=model.must_keep_context,
            host_bytes=self.saved_in_ram,
            running=model.running,
            queued=self.queued,
            progress=self.member.progress() if self.member else None,
        )

    def _count_running(self) -> None:
        self.model.running = len(self._running)
        self.model.running_since = next(iter(self._running.values()), None)

    def _count_failure(self, problem: str) -> None:
        self.report.problem = problem
        self.report.failures += 1

    def _take_waiting(self) -> list[Future[M]]:
        waiting = list(self._waiting)
        self._waiting.clear()
        self.note_waiting()
        return waiting

    def _changes_lost(self) -> ChangesLost:
        return ChangesLost(
            f"The model {self.model.name} was changed while it ran, and has since ended, which "
            "lost the change.",
            fix="It needs a restart, which confirms that it may answer without that change.",
        )

    def _unavailable(self, failure: Unavailable) -> Unavailable:
        error = failure.restated(failure.problem)
        error.retry_after = self.model.not_before - time.monotonic()
        return error
