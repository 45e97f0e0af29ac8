"""Decides which changes of state may run on a GPU at the same time.

Any number of models on a GPU may go to sleep at once. Only one wakes at a time, or two would count
on the same free memory. A start has its GPUs to itself, because a server that starts cold measures
the free memory to size its KV cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ray_ckpt.pool.state import Model, State


class Move(NamedTuple):
    name: str
    to: State
    gpus: tuple[str, ...]
    keeps: int = 0  # for a move to "resident": the most bytes that stay, besides its context


class Moves:
    """The moves that are under way, and those that one plan adds to them."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.added: list[Move] = []
        self.moving: set[str] = set()  # the names of the models that are changing their state
        self.changing: set[str] = set()  # the GPUs of those models
        # GPUs on which a model is possibly taking memory: it is starting, waking or being stopped.
        self._filling: set[str] = set()
        self._exclusive: set[str] = set()  # GPUs on which no other move may begin
        for model in models:
            if model.target:
                self._note(model, model.target, model.gpus)

    def add(
        self, model: Model, to: State, gpus: tuple[str, ...] | None = None, keeps: int = 0
    ) -> None:
        """Add a move, unless it has to wait for another. A later plan then asks for it again."""
        gpus = model.gpus if gpus is None else gpus
        if model.name not in self.moving and not self.is_blocked(model, to, gpus):
            self._note(model, to, gpus)
            self.added.append(Move(model.name, to, gpus, keeps))

    def is_blocked(self, model: Model, to: State, gpus: tuple[str, ...]) -> bool:
        """Whether a change that is under way on these GPUs keeps this one from beginning."""
        if _must_run_alone(model, to):
            return not self.changing.isdisjoint(gpus)
        return not (self._filling if to == "awake" else self._exclusive).isdisjoint(gpus)

    def _note(self, model: Model, to: State, gpus: tuple[str, ...]) -> None:
        self.moving.add(model.name)
        self.changing.update(gpus)
        if _must_run_alone(model, to):
            self._exclusive.update(gpus)
        if _must_run_alone(model, to) or to == "awake":
            self._filling.update(gpus)


def _must_run_alone(model: Model, to: State) -> bool:
    """Whether no other move may run on the model's GPUs during this one.

    That is so for a start. It is also so for stopping a sleeper, since the gateway wakes a model of
    the kind `command` before it stops it, so that the command can shut down cleanly.
    """
    return model.state == "stopped" or (to == "stopped" and model.state != "awake")
