"""`Pool`, which lets more Engines than fit on the GPUs take turns on them."""

import atexit
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import msgspec

from ray_ckpt import fields
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.pool.lease import Lease
from ray_ckpt.pool.member import Member
from ray_ckpt.pool.scheduler import Scheduler
from ray_ckpt.pool.state import Limits
from ray_ckpt.settings import OptionKeywords, Options
from ray_ckpt.workloads.python.engine import Engine, checked_target

_DEFAULT = Limits()
_DRAIN_SECONDS = 60  # how long a sleep waits for calls that outlast their `use` block


class Pool:
    """Wakes each Engine when it is used, and puts others to sleep to make room."""

    def __init__(
        self,
        *,
        max_awake: int | None = None,
        idle_seconds: float = _DEFAULT.idle_seconds,
        time_slice: float = _DEFAULT.time_slice,
        max_queue: int = _DEFAULT.max_queue,
        keep_resident: bool = _DEFAULT.keep_resident,
    ) -> None:
        given = Limits(
            max_awake=max_awake,
            idle_seconds=idle_seconds,
            time_slice=time_slice,
            max_queue=max_queue,
            keep_resident=keep_resident,
            max_wait=math.inf,  # a `use` block may rightly last for hours
        )
        settings = fields.of(Limits)
        limits = Limits(**fields.check(settings, {it: getattr(given, it) for it in settings}))
        self._scheduler: Scheduler[_Member] = Scheduler(limits)
        atexit.register(self.close)

    def add(
        self,
        name: str,
        target: type | str,
        /,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        gpus: int = 1,
        pin: bool = False,
        **options: Unpack[OptionKeywords],
    ) -> None:
        """Add a model, or replace one. `options` are those of `Engine.start`.

        It starts at its first use, or at once if `pin` keeps it awake.
        """
        target = checked_target(target, args, kwargs)
        start = functools.partial(Engine._start, target, args, kwargs, Options.parse(**options))
        self._scheduler.put(
            name, _Recipe(start, fields.Field(fields.Count).check("gpus", gpus)), pin
        )

    def remove(self, name: str) -> None:
        """End a model once those who use it have finished."""
        self._scheduler.remove(name)

    def use(self, name: str, *, changes: bool = False) -> "_Use":
        """Under `with` or `async with`, gives the model's Engine, and keeps it awake meanwhile.

        Pass `changes=True` if the block changes the engine, as by loading new weights. The pool
        then never replaces it with a copy from its snapshot, which would lack the change. If the
        engine ends anyway, as in a crash, `use` raises until `restart` is called.
        """
        return _Use(self._scheduler.use(name), changes)

    def restart(self, name: str) -> None:
        """Stop a model once those who use it have finished, and give up its changes."""
        self._scheduler.restart(name)

    def status(self) -> dict[str, dict[str, Any]]:
        """Each model's state, memory, queue and last wake time."""
        return {it.name: msgspec.to_builtins(it) for it in self._scheduler.status()}

    def close(self) -> None:
        """End every engine. Leaving `with` or exiting does this too."""
        atexit.unregister(self.close)
        self._scheduler.close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Recipe(msgspec.Struct, frozen=True):
    start: Callable[[Mapping[str, str]], Engine]
    gpus: int

    def make(self) -> "_Member":
        return _Member(self.start)


class _Member(Member):
    engine: Engine

    def __init__(self, start: Callable[[Mapping[str, str]], Engine]) -> None:
        self._start = start

    def start(self, env: Mapping[str, str]) -> CheckpointInfo:
        self.engine = self._start(env)
        # At exit the pool closes the engine. If it closed itself first, the pool would see a crash.
        atexit.unregister(self.engine.close)
        return self.engine.info

    def sleep(self, plan: SleepPlan) -> None:
        self.engine._sleeper.sleep(plan, _DRAIN_SECONDS)

    def wake(self) -> None:
        self.engine._sleeper.wake()

    def sizes(self) -> Sizes:
        return self.engine._sleeper.sizes()

    def stop(self) -> None:
        if hasattr(self, "engine"):  # it has none if its start failed
            self.engine.close()

    def why_ended(self) -> str | None:
        return self.engine._why_ended()

    def pids(self) -> list[int]:
        return self.engine._replica.tree.host_pids() if hasattr(self, "engine") else []


class _Use:
    def __init__(self, lease: Lease[_Member], changes: bool) -> None:
        self._lease = lease
        self._changes = changes

    def _engine_of(self, member: _Member) -> Engine:
        if self._changes:
            member.changes += 1
        return member.engine

    def __enter__(self) -> Engine:
        return self._engine_of(self._lease.__enter__())

    def __exit__(self, *_: object) -> None:
        self._lease.__exit__()

    async def __aenter__(self) -> Engine:
        return self._engine_of(await self._lease.__aenter__())

    async def __aexit__(self, *_: object) -> None:
        self._lease.__exit__()
