"""Chooses among several pools that can all run the same models. It is a pure function.

Under Ray Serve, each replica has a pool. A model's requests fill one replica before they go to the
next, so the copies that a burst has woken fall idle again once it is over.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, get_args

import msgspec
import xxhash

from ray_ckpt.pool.state import State

# A model is "in use" for this long after a request. It is then not evicted for a further copy of
# another model.
IN_USE_SECONDS = 30

_QUICKEST_FIRST: tuple[State, ...] = get_args(State)


class Outlook(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request for one model would find in one pool."""

    state: State = "stopped"  # for a model that is leaving the GPU, the state that it will have
    is_waking: bool = False
    is_in_use: bool = False
    is_failing: bool = False  # its requests are refused for now
    victims: tuple[str, ...] = ()  # the awake models that would have to make room for it


class Replica(NamedTuple):
    outlooks: Mapping[str, Outlook]
    # For each model, the requests that run or wait here. This may be newer than `outlooks`.
    requests: Mapping[str, int]


class Choice(NamedTuple):
    replica: str
    # A replica on which to wake the model too. It gets no request until the model is awake there,
    # so a wake that is slow or fails does no harm.
    also_wake: str | None = None
    is_busy: bool = False  # whether `replica` has `limit` requests for the model, or more


class _Readiness(IntEnum):
    AWAKE = 0
    LEAVING = 1  # awake, but a waiting model needs its room
    WAKING = 2
    STARTING = 3


_STOPPED = Outlook()


def choose(model: str, replicas: Mapping[str, Replica], limit: int) -> Choice:
    """Choose the replica for one request. `limit` is how many requests make a model busy there."""
    # Each model prefers the replicas in an order of its own, which is the same for every caller.
    order = sorted(replicas, key=lambda it: xxhash.xxh3_64_intdigest(f"{model} {it}".encode()))
    places = [_Place(model, name, replicas) for name in order]
    active = [it for it in places if it.readiness is not None]
    others = [it for it in places if it.readiness is None and not it.outlook.is_failing]
    if not active:
        chosen = min(others or places, key=_Place.cost_of_waking)
        # Two models would go on taking turns here, even though another replica has room for one.
        with_room = (it.name for it in others if not it.rivals())
        return Choice(chosen.name, next(with_room, None) if chosen.disturbs() else None)

    best = min(it.readiness for it in active if it.readiness is not None)
    ready = [it for it in active if it.readiness == best]
    for place in ready:
        if place.requests < limit:
            return Choice(place.name)
    also_wake = None
    needs_a_copy = sum(it.requests for it in active) >= limit * len(active)
    if needs_a_copy and (harmless := [it for it in others if not it.disturbs()]):
        also_wake = min(harmless, key=_Place.cost_of_waking).name
    return Choice(min(ready, key=lambda it: it.requests).name, also_wake, is_busy=True)


class _Place:
    """One model on one replica."""

    def __init__(self, model: str, name: str, replicas: Mapping[str, Replica]) -> None:
        self.name = name
        self._model = model
        self._replicas = replicas
        self._replica = replicas[name]
        self.outlook = self._outlook_of(model)
        self.requests = self._replica.requests.get(model, 0)
        self.readiness = self._readiness()

    def rivals(self) -> set[str]:
        """The models that a wake here would evict, or with which it would compete for room."""
        return {*self.outlook.victims, *self._waiting()} - {self._model}

    def disturbs(self) -> bool:
        return any(map(self._is_in_use, self.rivals()))

    def cost_of_waking(self) -> tuple[int, bool, bool, int, int]:
        """A wake is quicker than a restore, so the model's own state counts before all else."""
        rivals = self.rivals()
        return (
            _QUICKEST_FIRST.index(self.outlook.state),
            any(self._is_in_use(it) and not self._is_awake_elsewhere(it) for it in rivals),
            any(self._replica.requests.get(it) for it in rivals),
            len(rivals),
            sum(it.state == "awake" for it in self._replica.outlooks.values()),
        )

    def _readiness(self) -> _Readiness | None:
        """None if the model is neither awake nor on its way."""
        if self.outlook.state == "awake":
            is_victim = any(self._model in self._outlook_of(it).victims for it in self._waiting())
            return _Readiness.LEAVING if is_victim else _Readiness.AWAKE
        if self.outlook.is_failing or not (self.requests or self.outlook.is_waking):
            return None
        return _Readiness.STARTING if self.outlook.state == "stopped" else _Readiness.WAKING

    def _waiting(self) -> list[str]:
        asked_for = (model for model, count in self._replica.requests.items() if count)
        return [model for model in asked_for if self._outlook_of(model).state != "awake"]

    def _is_in_use(self, model: str) -> bool:
        return bool(self._replica.requests.get(model)) or self._outlook_of(model).is_in_use

    def _is_awake_elsewhere(self, model: str) -> bool:
        elsewhere = (it for name, it in self._replicas.items() if name != self.name)
        return any(it.outlooks.get(model, _STOPPED).state == "awake" for it in elsewhere)

    def _outlook_of(self, model: str) -> Outlook:
        return self._replica.outlooks.get(model, _STOPPED)
