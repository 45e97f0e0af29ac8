"""Starts a replica: from a snapshot if one may be used, else cold, capturing where it can."""

from contextlib import closing

from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, ConfigError, Damaged, NoSnapshot, RestoreFailed
from ray_ckpt.lifecycle import lookup, successors
from ray_ckpt.lifecycle.cold_start import start_cold
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import Start, translated
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.settings import Options


def start(workload: Workload, options: Options) -> Replica:
    run = Start(workload, options)
    if run.mode == "off":
        run.reason = NoSnapshot('the mode is "off"')
        return start_cold(run)
    try:
        return successors.restore_any(run)
    except ConfigError:
        raise
    except Exception as error:
        run.reason = translated(error, RestoreFailed)
    if run.mode == "require":
        message = f'Cannot restore {workload.name}, and the mode is "require": {run.reason}'
        raise type(run.reason)(message) from run.reason.__cause__
    is_missing = isinstance(run.reason, NoSnapshot | Damaged)
    if run.mode == "auto" and run.key and (is_missing or successors.is_due(run)):
        from ray_ckpt.lifecycle.first_start import start_and_capture

        return start_and_capture(run)
    return start_cold(run)


def explain(workload: Workload, options: Options) -> tuple[bool, str]:
    """Whether this node would restore the workload, and why."""
    run = Start(workload, options)
    if run.mode == "off":
        return False, 'the mode is "off"'
    try:
        snapshot = lookup.find(run, run.identify()).snapshot
        with closing(snapshot), closing(run.new_tree()) as tree:
            criu.checked_version(criu.find())
            tree.sandbox.wait_until_ready()
            return True, f"the snapshot {run.key} holds (tier: {snapshot.tier})"
    except ConfigError:
        raise
    except CheckpointError as error:
        return False, str(error)
