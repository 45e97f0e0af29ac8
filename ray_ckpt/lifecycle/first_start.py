"""One attempt to capture: starts an engine with its inputs recorded, and makes its snapshot."""

import os
from contextlib import ExitStack, closing

from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, NoRoom, NotCapturable, StoreError, Unsupported
from ray_ckpt.gpu import preloads
from ray_ckpt.gpu.preloads import AllocatorUse
from ray_ckpt.inputs import collect
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.lifecycle import failed_capture
from ray_ckpt.lifecycle.capture import Capture
from ray_ckpt.lifecycle.cold_start import note_allocator_conflict
from ray_ckpt.lifecycle.outcomes import LookAgain, NeedsColdStart, NeedsSecondRun
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import Start, log, translated
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.randomness import plan as randomness
from ray_ckpt.sandbox.client import Supervisor


def try_capture(
    start: Start,
    reason: CheckpointError,
    replaces: tuple[str, ...],
    earlier_seeds: set[int] | None = None,
) -> Replica | LookAgain | NeedsColdStart | NeedsSecondRun:
    """Return the restored copy if the capture works, and otherwise the original if it can serve.

    `reason` says why nothing was restored. `replaces` has the ids of the snapshots that failed on
    this node. An error in the workload's own initialisation or warm-up is raised.
    """
    start.reason = reason
    with ExitStack() as cleanup:
        try:
            failed_capture.refuse_to_repeat(start)
            criu.checked_version(criu.find())
            original = cleanup.enter_context(closing(start.ready_tree()))
        except CheckpointError as error:
            return NeedsColdStart(error)
        assert start.key is not None
        with start.phases("wait"):
            if start.workload.wait_to_capture(start.key, start.repository.location):
                return LookAgain()
        try:
            _spawn_recorded(start, original)
        except (CheckpointError, OSError) as error:
            return NeedsColdStart(translated(error, Unsupported), with_sandbox=False)

        with closing(Capture(start, original, replaces)) as capture:
            try:
                start.initialize(original)
            except Exception as error:
                if conflict := note_allocator_conflict(start, original, AllocatorUse.ALL, error):
                    reason = _give_up(start, capture, conflict.reason)
                    return NeedsColdStart(reason, allocator_use=conflict.next_use)
                raise
            try:
                copy = capture.run(earlier_seeds)
            except Exception as error:
                start.reason = _give_up(start, capture, translated(error, NotCapturable))
            else:
                if isinstance(copy, NeedsSecondRun):
                    return copy
                with start.phases("retire"):
                    original.close()
                return copy.activate("captured")
            if start.workload.is_slowed_for_snapshots and not start.options.publishing:
                log.warning("Starting again at full speed: %s", start.describe(start.reason))
                return NeedsColdStart(start.reason)
            try:
                capture.undo()
                replica = Replica(start, original).activate("cold")
            except Exception as error:
                why = start.describe(error)
                log.warning("%s did not survive the attempt: %s", start.workload.name, why)
                return NeedsColdStart(start.reason)
        cleanup.pop_all()
        return replica


def _spawn_recorded(start: Start, tree: Tree) -> None:
    start.open_network(tree)
    os.mkdir(tree.recording_folder)
    libraries = randomness.preload(tree.sandbox.folder) + collect.preload()
    for_gpu = preloads.for_capture(start.launch.env, tree.private_network)
    variables = collect.environment(f"{tree.sandbox.run_dir}/inputs") | for_gpu.variables
    tree.sandbox.call(Supervisor.watch_opens)
    tree.spawn(libraries + for_gpu.libraries, variables)


def _give_up(start: Start, capture: Capture, failure: CheckpointError) -> CheckpointError:
    """Return the reason to report. Unless the failure may be temporary, leave a note of it."""
    reason = failure.restated(f"cannot snapshot {start.workload.name}: {failure.problem}")
    is_temporary = isinstance(failure, NoRoom | StoreError | InputsChanged)
    # A slowed workload would otherwise start twice at each launch on a node that is too small.
    if not is_temporary or (isinstance(failure, NoRoom) and start.workload.is_slowed_for_snapshots):
        failed_capture.remember(start, reason, capture.recording.inputs_so_far())
    return reason
