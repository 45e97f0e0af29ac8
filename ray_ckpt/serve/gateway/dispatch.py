"""Gives each request a replica of Pool, and wakes further copies of a busy model."""

import asyncio
import contextvars
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec

from ray_ckpt.pool import spread
from ray_ckpt.serve.gateway.reports import Report, Reports

log = logging.getLogger("ray_ckpt")

ANY_REPLICA = "any"
# While a further copy wakes, the requests that a busy copy has no room for wait at most this long.
# That is enough for a wake or a restore. After it, they go to the busy copy.
WAIT_FOR_COPY_SECONDS = 2


class Place(NamedTuple):
    replica: str
    is_awake: bool  # whether the model is known to be awake there


class _Wake(msgspec.Struct):
    task: asyncio.Task[None]
    wait_until: float  # until when the model's requests may wait for it


class Dispatcher:
    """Its methods must all be called on one event loop."""

    def __init__(self, own_id: str, wake: Callable[[str, str], Awaitable[Report | None]]) -> None:
        """`wake` takes a replica and a model, and returns once that wake has ended."""
        self.reports = Reports()
        self._id = own_id
        self._wake = wake
        self._sent: Counter[tuple[str, str]] = Counter()  # open calls, by replica and model
        self._wakes: dict[tuple[str, str], _Wake] = {}  # by replica and model
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._call_ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @asynccontextmanager
    async def place(self, model: str, limit: int) -> AsyncIterator[Place]:
        """Chooses a replica, and counts the request as being there until the block ends."""
        async with self._turns[model]:  # keeps waiting requests in their order
            place = await self._choose(model, limit)
        self._sent[place.replica, model] += 1
        try:
            yield place
        finally:
            self._end_call(place.replica, model)

    def awake_at(self, model: str) -> Place | None:
        """The first replica on which the model is awake, for a request that must wake nothing."""
        for replica, report in sorted(self.reports.latest().items()):
            if model in report.outlooks and report.outlooks[model].state == "awake":
                return Place(replica, is_awake=True)
        return None

    async def _choose(self, model: str, limit: int) -> Place:
        while replicas := self._replicas():
            choice = spread.choose(model, replicas, limit)
            if choice.also_wake and (choice.also_wake, model) not in self._wakes:
                self._begin_wake(choice.also_wake, model)
            deadlines = (it.wait_until for (_, name), it in self._wakes.items() if name == model)
            if not choice.is_busy or (deadline := max(deadlines, default=0)) <= _now():
                outlook = replicas[choice.replica].outlooks.get(model)
                return Place(choice.replica, outlook is not None and outlook.state == "awake")
            self._call_ended[model].clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._call_ended[model].wait()
        return Place(ANY_REPLICA, is_awake=False)  # Serve keeps the request until one is running

    def _replicas(self) -> dict[str, spread.Replica]:
        """Our own requests are counted here, since a report would miss a burst."""
        reports = self.reports.latest()
        requests: dict[str, Counter[str]] = {replica: Counter() for replica in reports}
        for replica, report in reports.items():
            for sender, counts in report.requests.items():
                if sender != self._id:
                    requests[replica].update(counts)
        for (replica, model), count in self._sent.items():
            if replica in requests:
                requests[replica][model] += count
        return {name: spread.Replica(it.outlooks, requests[name]) for name, it in reports.items()}

    def _begin_wake(self, replica: str, model: str) -> None:
        log.info("Waking %s on the replica %s too.", model, replica)
        self._sent[replica, model] += 1
        # In the request's own context, Serve would cancel the wake along with that request.
        task = asyncio.create_task(self._run_wake(replica, model), context=contextvars.Context())
        self._wakes[replica, model] = _Wake(task, _now() + WAIT_FOR_COPY_SECONDS)

    async def _run_wake(self, replica: str, model: str) -> None:
        try:
            if report := await self._wake(replica, model):
                self.reports.add(report)
        except Exception as error:
            log.warning("The replica %s was not able to wake %s: %r", replica, model, error)
        finally:
            self._end_call(replica, model)
            self._wakes[replica, model].wait_until = 0
        # If the wake has failed at once, this pause keeps each request from trying it again.
        await asyncio.sleep(WAIT_FOR_COPY_SECONDS)
        del self._wakes[replica, model]

    def _end_call(self, replica: str, model: str) -> None:
        self._sent[replica, model] -= 1
        if not self._sent[replica, model]:
            del self._sent[replica, model]
        self._call_ended[model].set()


def _now() -> float:
    return asyncio.get_running_loop().time()
