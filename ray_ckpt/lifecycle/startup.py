"""Decides how a replica starts: by a restore, by a capture, or cold."""

from contextlib import closing

from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, ConfigError, Damaged, NoSnapshot
from ray_ckpt.lifecycle import lookup
from ray_ckpt.lifecycle.cold_start import try_cold_start
from ray_ckpt.lifecycle.outcomes import (
    LookAgain,
    NeedsColdStart,
    NeedsSecondRun,
    NotRestored,
    RestoreAgain,
    SnapshotFailed,
)
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.restore import try_restore
from ray_ckpt.lifecycle.start import Start, errors_worded_for, log
from ray_ckpt.lifecycle.successors import FailedSnapshots
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.settings import Options

_MOST_SNAPSHOTS_TRIED = 3
_MODE_IS_OFF = 'the mode is "off"'

_Outcome = (
    Replica
    | RestoreAgain
    | SnapshotFailed
    | NotRestored
    | LookAgain
    | NeedsSecondRun
    | NeedsColdStart
)


def start(workload: Workload, options: Options) -> Replica:
    """Return a replica that serves.

    Raises only for a wrong setting, for an error in the workload's own start, or if the mode is
    "require" and no snapshot restores.
    """
    with errors_worded_for(options.front_end):
        return _try_until_serving(Start(workload, options))


def _try_until_serving(run: Start) -> Replica:
    """Make attempts until one gives a replica. Each case says what follows one kind of outcome."""
    failed = FailedSnapshots()
    may_repeat = True  # one RestoreAgain is followed for each snapshot that is tried
    outcome: _Outcome
    if run.mode == "off":
        outcome = NeedsColdStart(NoSnapshot(_MODE_IS_OFF))
    else:
        outcome = try_restore(run, failed.tried)

    while True:
        match outcome:
            case Replica():
                if outcome.info.origin == "restored":
                    failed.keep_avoiding(run)
                return outcome

            case RestoreAgain() if may_repeat:
                may_repeat = False
                outcome = try_restore(run, failed.tried, defer_checks=False)

            case RestoreAgain(reason):
                outcome = NotRestored(reason)

            case SnapshotFailed(reason):
                failed.add(outcome)
                may_repeat = True
                if len(failed.tried) < _MOST_SNAPSHOTS_TRIED:
                    outcome = try_restore(run, failed.tried)
                else:
                    outcome = NotRestored(reason)

            case NotRestored():
                failed.add(outcome)
                reason = failed.most_telling(outcome.reason)
                is_missing = isinstance(reason, NoSnapshot | Damaged)
                may_capture = run.mode == "auto" and run.key is not None
                if run.mode == "require":
                    lead = f'Cannot restore {run.workload.name}, and the mode is "require"'
                    raise reason.restated(f"{lead}: {reason.problem}")
                elif not (may_capture and (is_missing or failed.need_successor(reason))):
                    outcome = NeedsColdStart(reason)
                elif not is_missing and (delay := failed.why_successor_waits(run)):
                    outcome = NeedsColdStart(reason.restated(f"{reason.problem} ({delay})"))
                else:
                    # A restore does not need the code for captures, which is slow to import.
                    from ray_ckpt.lifecycle.first_start import try_capture

                    outcome = try_capture(run, reason, replaces=failed.ids())

            case LookAgain():
                outcome = try_restore(run, failed.tried)

            case NeedsSecondRun(seeds):
                log.warning(
                    "%s computes the seed of a random generator. It is initialised once more "
                    "before the capture, to see whether that seed differs between starts.",
                    run.workload.name,
                )
                run.phases.merge(("init", "warmup"), into="first run")
                outcome = try_capture(run, reason, failed.ids(), seeds)

            case NeedsColdStart():
                if run.workload.is_slowed_for_snapshots:
                    run.give_up_snapshots()
                outcome = try_cold_start(run, outcome)


def explain(workload: Workload, options: Options) -> tuple[bool, str]:
    """Return whether this node would restore the workload, and a sentence that says why."""
    run = Start(workload, options)
    if run.mode == "off":
        return False, _MODE_IS_OFF
    try:
        snapshot = lookup.find(run, run.identify()).snapshot
        with closing(snapshot), closing(run.new_tree()) as tree:
            criu.checked_version(criu.find())
            tree.sandbox.wait_until_ready()
        return True, f"the inputs of the snapshot {run.key} are unchanged (tier: {snapshot.tier})"
    except CheckpointError as error:
        why = run.describe(error)
        if isinstance(error, ConfigError):
            raise
        return False, why
