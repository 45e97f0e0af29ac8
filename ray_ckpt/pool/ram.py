"""Keeps account of the node's RAM within one plan. It is part of the policy."""

from collections.abc import Sequence

from ray_ckpt.pool.moves import Moves
from ray_ckpt.pool.state import SLEEPING, Model, Node

RAM_RESERVE = 1 << 30
_UNMEASURED_RAM = 2 << 30  # what a model is assumed to need for each GPU, until it is measured


class RamBudget:
    def __init__(self, models: Sequence[Model], node: Node, moves: Moves) -> None:
        self._models = models
        self._moves = moves
        self.spare = node.ram_free - RAM_RESERVE
        starting = [it for it in models if it.state == "stopped" and it.target]
        falling_asleep = [
            it for it in models if it.state in ("awake", "resident") and it.target in SLEEPING
        ]
        # The RAM that the starts and sleeps under way are expected to take.
        self.promised = sum(map(needed_to_start, starting))
        self.promised += sum(it.sleep_ram for it in falling_asleep)
        self.is_being_freed = any(it.target == "stopped" for it in models)

    def take_for_sleep(self, model: Model) -> bool:
        """Whether a model may move its memory to RAM now.

        A model without a snapshot moves all of its weights to RAM. If they do not fit, it is
        stopped and needs a cold start. So sleepers that can be restored are stopped to make room.
        """
        if model.sleep_ram > max(self.spare - self.promised, 0):
            restorable = [it for it in self._models if it.has_snapshot and not it.is_irreplaceable]
            if self.promised or self.stop_a_sleeper(restorable):
                return False
        self.promised += model.sleep_ram
        return True

    def stop_a_sleeper(self, among: Sequence[Model]) -> bool:
        """Stop one at a time, and then measure again. Returns whether RAM is about to be freed."""
        sleepers = [it for it in among if it.state in SLEEPING]
        if sleepers and not self.is_being_freed:
            self._moves.add(min(sleepers, key=cost_of_stopping), "stopped")
            self.is_being_freed = True
        return self.is_being_freed


def cost_of_stopping(model: Model) -> tuple[bool, bool, bool, bool, float]:
    """Lost changes cost the most, then lost requests, a delay to waiting ones, and a cold start."""
    is_waited_for = model.waiting_since is not None
    has_requests = model.running > 0
    return model.is_changed, has_requests, is_waited_for, not model.has_snapshot, model.last_used


def needed_to_start(model: Model) -> int:
    return _UNMEASURED_RAM * max(model.gpu_count, 1) if model.ram is None else model.ram
