"""One request's use of a model, which keeps the model awake."""

import asyncio
import time
from concurrent.futures import Future
from typing import Generic, Protocol

from ray_ckpt.pool.member import M
from ray_ckpt.pool.record import ModelRecord


class _Scheduler(Protocol[M]):
    def enter(self, name: str, ticket: Future[M], is_passive: bool) -> ModelRecord[M]: ...

    def leave(self, record: ModelRecord[M], ticket: Future[M], is_passive: bool) -> None: ...


class Lease(Generic[M]):
    """Keeps a model awake, under `with` or `async with`. Entering waits until it is."""

    def __init__(self, scheduler: _Scheduler[M], name: str, is_passive: bool) -> None:
        self._scheduler = scheduler
        self._name = name
        self._is_passive = is_passive
        self._ticket: Future[M] = Future()
        self._ticket.set_running_or_notify_cancel()  # only the scheduler may complete it
        self.wait_seconds = 0.0
        self.wake_seconds = 0.0  # the part of the wait in which the model started or woke

    @property
    def is_in_the_way(self) -> bool:
        """Whether the model would leave the GPU now, but for its running requests."""
        return self._record.model.is_in_the_way

    def __enter__(self) -> M:
        self._record = self._scheduler.enter(self._name, self._ticket, self._is_passive)
        try:
            return self._ticket.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._scheduler.leave(self._record, self._ticket, self._is_passive)

    async def __aenter__(self) -> M:
        began = time.monotonic()
        self._record = self._scheduler.enter(self._name, self._ticket, self._is_passive)
        try:
            if self._ticket.done():
                return self._ticket.result()
            member = await asyncio.wrap_future(self._ticket)
        except BaseException:
            self.__exit__()
            raise
        self.wait_seconds = time.monotonic() - began
        if self._record.model.awake_since > began:
            self.wake_seconds = min(self._record.report.last_wake_seconds or 0, self.wait_seconds)
        return member

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
