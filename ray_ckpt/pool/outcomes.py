"""What the end of a move means for its model: after a failure, whether and how to try again."""

import logging
import time
from collections.abc import Iterable

from ray_ckpt.errors import Busy, CheckpointError, ConfigError, NoRoom
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.pool.member import M
from ray_ckpt.pool.moves import Move
from ray_ckpt.pool.record import ModelRecord
from ray_ckpt.pool.state import Model, State

log = logging.getLogger("ray_ckpt")


def note_wake(record: ModelRecord[M], info: CheckpointInfo | None, seconds: float) -> None:
    model = record.model
    report = record.report
    model.awake_since = model.last_used = time.monotonic()
    model.draining_since = None
    record.has_served = not model.must_stop
    report.wakes += 1
    report.last_wake_seconds = seconds
    if info:
        report.origin = info.origin
        report.reason = None if info.origin == "restored" else info.reason
        report.problem = None if model.has_snapshot else f"It has no snapshot: {info.reason}"
    log.info("%s is awake after %.2f s", model.name, seconds)
    record.forget_failures()
    # Admit its waiting requests now, or the next plan could evict it before any has run.
    record.admit_waiting()


def state_after_move(move: Move, sizes: Sizes) -> State:
    if move.to == "asleep" and sizes.must_keep_context:
        return "standby"
    return "standby" if move.to == "resident" and not sizes.resident else move.to


def state_after_failure(model: Model, move: Move, error: Exception) -> State:
    """A move that lacked memory has lost nothing. Other failures may leave the model unusable."""
    if isinstance(error, Busy):
        return model.state
    is_worth_retrying = move.to == "awake" or _may_sleep_with_more_ram(model)
    return model.state if isinstance(error, NoRoom) and is_worth_retrying else "stopped"


def note_failure(
    record: ModelRecord[M], was: State, move: Move, error: Exception, models: Iterable[Model]
) -> None:
    """`was` is the model's state before the move, and `models` are all those of the pool."""
    model = record.model
    wanted = move.to
    reason = str(error) or repr(error)
    if model.must_stop and not (model.running and model.state != "stopped"):
        return
    if model.has_lost_changes:
        log.warning("%s could not become %s, and was stopped: %s", model.name, wanted, reason)
    elif isinstance(error, Busy):
        log.info("%s finishes its requests before it sleeps: %s", model.name, error.problem)
        model.can_pause_generation = False  # until its next wake
    elif wanted != "awake" and model.state != "stopped":
        log.warning("%s could not sleep. Trying again with more RAM: %s", model.name, reason)
        model.sleep_ram = _most_sleep_ram(model)  # the policy frees this much, if it can
    elif wanted != "awake":
        log.warning("%s could not sleep, and was stopped: %s", model.name, reason)
    elif model.size is not None and (was == "stopped" or isinstance(error, NoRoom)):
        log.warning("%s did not wake. Trying again on an empty GPU: %s", model.name, reason)
        model.size = None  # the policy gives a model of unknown size a whole GPU
    elif was != "stopped" and not isinstance(error, NoRoom):
        log.warning("%s did not wake, and is started anew: %s", model.name, reason)
    elif _may_fit_without_kept_contexts(record, move.gpus, error, models):
        log.warning(
            "%s did not wake. Trying again without the contexts of other models: %s",
            model.name,
            reason,
        )
        model.needs_empty_gpus = True
    else:
        record.fail(error if isinstance(error, CheckpointError) else CheckpointError(reason))


def _may_fit_without_kept_contexts(
    record: ModelRecord[M], gpus: tuple[str, ...], error: Exception, models: Iterable[Model]
) -> bool:
    """Whether to try a failed model again, after stopping those that must keep their contexts.

    A server that lacks GPU memory fails with an error of its own, which we cannot tell from
    others. That gets one such try, so that a broken model does not stop others again and again.
    """
    if record.model.needs_empty_gpus or isinstance(error, ConfigError):
        return False
    if record.failures_in_a_row and not isinstance(error, NoRoom):
        return False
    others = (it for it in models if it is not record.model)
    on_standby = (it for it in others if it.state == "standby" and set(it.gpus) & set(gpus))
    return any(it.must_keep_context and not it.is_irreplaceable for it in on_standby)


def _most_sleep_ram(model: Model) -> int:
    """A sleep saves no more than the model has on its GPUs."""
    return max(model.on_gpu, model.allocated) * len(model.gpus)


def _may_sleep_with_more_ram(model: Model) -> bool:
    """Whether to retry a sleep that lacked memory, since a stop costs a cold start or requests."""
    has_had_most = model.sleep_ram >= _most_sleep_ram(model)
    is_costly = not model.has_snapshot or model.running > 0
    return model.state in ("awake", "resident") and is_costly and not has_had_most
