"""Starts a replica with its inputs recorded, and captures it. On any failure it serves cold."""

import os
from contextlib import ExitStack, closing

from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, NoRoom, NotCapturable, StoreError, Unsupported
from ray_ckpt.gpu import devices
from ray_ckpt.inputs import collect
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.lifecycle import failed_capture
from ray_ckpt.lifecycle.capture import Capture
from ray_ckpt.lifecycle.cold_start import allocator_conflict, start_cold
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.seeds import NeedsSecondRun
from ray_ckpt.lifecycle.start import Start, log, translated
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.randomness import plan as randomness
from ray_ckpt.sandbox.client import Supervisor


class _StartCold(Exception):
    """The engine must be started again, leaving out what is False here."""

    def __init__(self, *, sandbox: bool = True, allocator: bool = True) -> None:
        self.sandbox, self.allocator = sandbox, allocator


def start_and_capture(start: Start, earlier_seeds: set[int] | None = None) -> Replica:
    try:
        with ExitStack() as cleanup:
            original = cleanup.enter_context(closing(_prepare(start)))
            _spawn_recorded(start, original)
            _initialize(start, original)
            with closing(Capture(start, original, earlier_seeds)) as capture:
                outcome = _capture(start, capture)
                if isinstance(outcome, NeedsSecondRun):
                    original.close()
                    log.warning("%s %s", start.workload.name, outcome.explanation)
                    return start_and_capture(start, outcome.seeds)
                if outcome:
                    with start.phases("retire"):
                        original.close()
                    return outcome.activate("captured")
                replica = _resume_original(start, capture, original)
            cleanup.pop_all()
            return replica
    except _StartCold as again:
        sandbox, allocator = again.sandbox, again.allocator
    return start_cold(start, sandbox=sandbox, allocator=allocator)


def _prepare(start: Start) -> Tree:
    try:
        failed_capture.refuse_to_repeat(start)
        criu.checked_version(criu.find())
        return start.ready_tree()
    except CheckpointError as error:
        start.reason = error
        raise _StartCold from None


def _spawn_recorded(start: Start, tree: Tree) -> None:
    try:
        start.open_network(tree)
        os.mkdir(tree.recording_folder)
        libraries = randomness.preload(tree.sandbox.folder) + collect.preload()
        libraries += devices.preload(start.launch.env)
        tree.sandbox.call(Supervisor.watch_opens)
        tree.spawn(libraries, collect.environment(f"{tree.sandbox.run_dir}/inputs"))
    except (CheckpointError, OSError) as error:
        start.reason = translated(error, Unsupported)
        raise _StartCold(sandbox=False) from None


def _initialize(start: Start, tree: Tree) -> None:
    """An error reaches the user, unless the allocator library may have caused it."""
    try:
        start.initialize(tree)
    except Exception as error:
        if conflict := allocator_conflict(start, tree, error):
            _give_up(start, NotCapturable(conflict), Capture(start, tree))
            raise _StartCold(allocator=False) from None
        raise


def _capture(start: Start, capture: Capture) -> Replica | NeedsSecondRun | None:
    try:
        return capture.run()
    except Exception as error:
        failure = translated(error, NotCapturable)
        temporary = isinstance(failure, NoRoom | StoreError | InputsChanged)
        _give_up(start, failure, None if temporary else capture)
        return None


def _resume_original(start: Start, capture: Capture, original: Tree) -> Replica:
    try:
        capture.undo()
        return Replica(start, original).activate("cold")
    except Exception as error:
        log.warning("%s did not survive the attempt: %s", start.workload.name, error)
        raise _StartCold from None


def _give_up(start: Start, failure: CheckpointError, attempt: Capture | None) -> None:
    """Remember the failure, with the inputs of `attempt`, if there is one."""
    why = f"cannot snapshot {start.workload.name}: {failure}"
    start.reason = type(failure)(why)
    if attempt:
        failed_capture.remember(start, why, attempt.inputs_so_far())
