"""Restores a snapshot: its processes and its GPU memory in parallel, then its hook and canary."""

import marshal
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from ray_ckpt.criu import command as criu
from ray_ckpt.criu import image
from ray_ckpt.criu.packing import Unpacker
from ray_ckpt.criu.page_fill import PageFill
from ray_ckpt.errors import (
    CheckpointError,
    ConfigError,
    Damaged,
    DriverRefusedRestore,
    Misread,
    NoRoom,
    RestoreFailed,
    StoreError,
    Unsupported,
)
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu import nccl_settings
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.lifecycle import lookup
from ray_ckpt.lifecycle.info import Origin
from ray_ckpt.lifecycle.outcomes import NotRestored, RestoreAgain, SnapshotFailed
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start, log, translated
from ray_ckpt.lifecycle.state import State
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.lifecycle.unnamed_logs import UnnamedLogs
from ray_ckpt.node import kernel, notes
from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.device import Device
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.inside import generators, process_state, relocation
else:
    process_state = Unimported("ray_ckpt.lifecycle.inside.process_state")
    generators = Unimported("ray_ckpt.lifecycle.inside.generators")
    relocation = Unimported("ray_ckpt.lifecycle.inside.relocation")


class _BeganTooEarly(RestoreFailed):
    """CRIU ran beside the check of the inputs, and so before this node had the snapshot's files."""


class _ReadTooEarly(RestoreFailed):
    """A thread of the copy got a variable's value of the capture, and may have kept it."""


def try_restore(
    start: Start, tried: Mapping[str, CheckpointError], defer_checks: bool = True
) -> Replica | RestoreAgain | SnapshotFailed | NotRestored:
    """Look up one snapshot and restore it. Only a ConfigError is raised.

    See `lookup.search` for `tried` and `defer_checks`.
    """
    loader: Loader | None = None

    def start_loader(state: State) -> None:
        nonlocal loader
        # Start it early, since its CUDA context takes longer to make than the inputs to check.
        if state.device and not loader:
            loader = always.enter_context(closing(Loader(start.launch.env)))

    try:
        with ExitStack() as always, ExitStack() as on_failure:
            with start.phases("lookup"):
                criu.find()
                tree = on_failure.enter_context(closing(start.new_tree()))
                start.repository.prepare_lookup()
                found = lookup.search(start, start.identify(), tried, start_loader, defer_checks)
            if isinstance(found, NotRestored):
                return found
            on_failure.callback(found.snapshot.close)
            try:
                restore(start, tree, found, loader, "restored")
                replica = Replica(start, tree, found.snapshot).activate("restored")
            except Exception as error:
                return _handle_failure(start, found, translated(error, RestoreFailed))
            on_failure.pop_all()
            return replica
    except ConfigError:
        raise
    except Exception as error:
        return NotRestored(translated(error, RestoreFailed))


def _handle_failure(
    start: Start, candidate: lookup.Candidate, error: CheckpointError
) -> RestoreAgain | SnapshotFailed | NotRestored:
    """Work out who is at fault. Discard a damaged snapshot, and avoid a failing one for a while."""
    snapshot = candidate.snapshot
    if candidate.is_outdated():  # then it is a miss, whatever else went wrong
        return RestoreAgain(error)
    if isinstance(error, _BeganTooEarly | _ReadTooEarly):
        return RestoreAgain(error)
    if isinstance(error, DriverRefusedRestore) and Devices(start.launch.env).avoids_pairs():
        return RestoreAgain(error)
    if isinstance(error, ConfigError):
        raise error
    if isinstance(error, NoRoom | StoreError | Unsupported):
        return NotRestored(error)  # it needs no note: it may be temporary, and is quickly detected
    if not isinstance(error, Damaged):
        lookup.avoid(start, snapshot.manifest, error, RETRY_SECONDS)
        return SnapshotFailed(error, snapshot.manifest, candidate.avoided)
    if snapshot.confirms_damage():
        snapshot.discard()
        return NotRestored(error)
    misread = Misread(
        f"{error.problem.rstrip('.')}. A second reading did not confirm that, so the snapshot "
        "stays.",
        fix="If it recurs, check this node's RAM, disk and GPU.",
    )
    misread.__cause__ = error
    lookup.avoid(start, snapshot.manifest, misread, RETRY_SECONDS)
    return NotRestored(misread, candidate.avoided)


def restore(
    start: Start,
    tree: Tree,
    candidate: lookup.Candidate,
    loader: Loader | None,
    origin: Origin,
    record_hooks: Callable[[Tree], AbstractContextManager[None]] | None = None,
) -> None:
    """Restore the snapshot into the empty `tree`, and return once the copy has passed its canary.

    A capture passes `record_hooks`, to learn what its copy reads in `after_restore`.
    """
    snapshot = candidate.snapshot
    state = candidate.state
    phases = start.phases
    blobs = snapshot.manifest.blobs

    def load() -> None:
        # Check first, or an outdated snapshot would take GPU memory from other replicas.
        candidate.require_unchanged_inputs()
        if loader and state.device:
            device_blobs = [blob for blob in blobs if blob.kind == "device"]
            loader.load(state.device, device_blobs, snapshot, phases)

    snapshot.prefetch()
    for process in state.device.processes if state.device else ():
        if not process.is_python:
            tree.native_peer(process.pid)  # its helper starts while CRIU works
    # The driver takes longest for processes with GPU memory, so they get their pages first.
    first = [it.pid for it in state.device.processes if it.regions] if state.device else []
    local = snapshot.tier != "store"
    pages = PageFill(tree.sandbox, state.image, blobs, snapshot, local=local, first=first)
    with closing(UnnamedLogs(start.launch)) as logs:
        to_restore = state.image
        if not candidate.is_checked:
            try:
                to_restore = logs.substitute(state.image)
            except OSError:
                logs.close()
                candidate.require_unchanged_inputs()
        if candidate.is_checked:
            load()
            _restore_processes(start, tree, candidate, to_restore, logs, check=None)
        else:
            # The check of the inputs may outlast CRIU. Queue the writing of the processes' memory
            # pages now, so that it does not wait for that check.
            with phases("sandbox"):
                pages.queue()
            _restore_processes(start, tree, candidate, to_restore, logs, check=load)
    # The lookup asked the store whether it still has the snapshot. Wait for that answer before any
    # code of the copy runs.
    with phases("store"):
        candidate.require_stored()
    _fill_and_attach(tree, candidate, pages, loader, phases)

    step = start.if_hooks("after_restore() and canary()", otherwise="the canary")
    with tree.time_limit(step, RestoreFailed, 10 * state.canary_seconds):
        with phases("hooks"):
            _adopt_launch(start, tree, state, stop_recording=record_hooks is None)
            start.open_network(tree)
            with record_hooks(tree) if record_hooks else nullcontext():
                start.workload.resume(tree, start.info(origin, snapshot))
        with phases("canary"):
            tree.call_all(generators.save)
            if start.workload.canary(tree) != state.canary:
                raise RestoreFailed(
                    "the canary's result differs from the one at capture.",
                    fix=if_hooks(
                        "If it depends on the time, the host or chance, change canary().",
                        otherwise="The canary must not depend on the time, the host or chance.",
                    ),
                )
            tree.call_all(generators.restore)


def _fill_and_attach(
    tree: Tree, candidate: lookup.Candidate, pages: PageFill, loader: Loader | None, phases: Phases
) -> None:
    """Give the stopped processes their pages, let them run, and give them their GPU state."""
    state = candidate.state
    # The driver cannot begin before the pages are filled. If the snapshot is in RAM, that fill and
    # the loader's transfer to the GPU compete for cores, so the loader pauses meanwhile.
    paused = loader.paused if loader and candidate.snapshot.tier == "ram" else nullcontext

    def running_peers(device: Device) -> Iterator[Peer]:
        if pages.first:
            yield from map(tree.gpu_peer, pages.first)
            with phases("pages.others"), paused():
                pages.continue_others()
        yield from (tree.gpu_peer(it.pid) for it in device.processes if it.pid not in pages.first)

    with phases("pages"), paused():
        pages.continue_first()
    tree.set_main(state.image.main)
    if state.device:
        assert loader is not None
        with phases("gpu"):
            loader.attach(running_peers(state.device), phases, disposable=True)


def _adopt_launch(start: Start, tree: Tree, state: State, stop_recording: bool) -> None:
    """Give the copy this launch's folders, environment and umask, and fresh random seeds."""
    from ray_ckpt.inputs.change import abridged
    from ray_ckpt.inputs.check import changed_exclusions, moves
    from ray_ckpt.inputs.variables import read_too_early

    if moved := moves(state.inputs, start.launch):
        tree.call_all(relocation.relocate, moved)
    with open(f"{tree.sandbox.folder}/environment", "rb") as file:
        then = marshal.load(file)
    # The copy keeps the settings for its ranks that the capture added to the environment.
    added = (nccl_settings.FOR_SNAPSHOTS | nccl_settings.ON_LOOPBACK).items() & then.items()
    now = dict(added) | tree.environment()
    changes = {k: (then.get(k), now.get(k)) for k in {*then, *now} if then.get(k) != now.get(k)}
    umasks = state.image.settings["umask"], tree.sandbox.settings["umask"]
    nonce = os.urandom(32)
    by_process = tree.call_all(process_state.adopt_launch, changes, umasks, nonce, stop_recording)
    reads = {read for of_process in by_process for read in of_process}
    if reads and (
        stale := list(read_too_early(reads, changes, state.inputs.variables, start.launch))
    ):
        raise _ReadTooEarly(
            f"a background thread read {abridged(stale, ', ')} from the environment during the "
            "restore, or started a child process that inherited them, before the values of this "
            "launch had replaced those of the capture.",
            fix=if_hooks(
                "Stop background work in before_snapshot(), and start it in after_restore().",
                otherwise="Have the program read such a variable while it starts, which makes it "
                "an input.",
            ),
        )
    if names := changed_exclusions(state.inputs, start.launch):
        advice = start.if_hooks(
            "If it keeps such a value, read it again in after_restore().",
            otherwise="If it keeps such a value, it still uses the old one.",
        )
        log.warning(
            "%s was restored although what it read at capture has changed: %s. %s",
            start.workload.name,
            ", ".join(names),
            advice,
        )


def _restore_processes(
    start: Start,
    tree: Tree,
    candidate: lookup.Candidate,
    to_restore: image.Image,
    logs: UnnamedLogs,
    check: Callable[[], None] | None,
) -> None:
    """Have CRIU restore the processes, still stopped, and put the snapshot's files on this node.

    If the inputs still need their `check`, that runs while CRIU does, and the files come after it.
    """
    snapshot = candidate.snapshot
    with start.phases("sandbox"):
        tree.sandbox.wait_until_ready()
    program = criu.find()
    # CRIU probes the kernel on each run unless it is given its earlier findings. A note keeps them.
    topic = f"kernel {kernel.boot_id()} {program} {tree.private_network}"
    known = notes.recall(topic) or b""

    # The dump may have caught a thread with the log of inputs open, so CRIU must find one.
    os.makedirs(tree.recording_folder)
    os.mknod(f"{tree.recording_folder}/log", 0o600)

    unpackers: list[Unpacker] = []
    put_files_back = partial(_put_files_back, start, tree, candidate, logs)

    def meanwhile() -> None:
        if check:
            check()
            put_files_back(unpackers.pop())

    try:
        current = image.restore(
            tree.sandbox,
            to_restore,
            snapshot.manifest.blobs,
            snapshot,
            launch=start.launch,
            kernel_facts=known,
            phases=start.phases,
            unpacked=unpackers.append if check else put_files_back,
            meanwhile=meanwhile,
        )
    except image.CriuFailed as error:
        # CRIU may have needed an output, such as a mapped library. Whether one was absent cannot be
        # told now, because another replica on this node may have put it back since.
        if check and (candidate.state.inputs.outputs or logs.fds):
            raise _BeganTooEarly(f"{error}.") from None
        criu.checked_version(program)
        kept = start.repository.keep_log(snapshot.manifest.key, error.log)
        raise RestoreFailed(f"{error}.", fix=f"Its log is in {kept}." if kept else "") from None
    os.unlink(f"{tree.recording_folder}/log")
    os.rmdir(tree.recording_folder)  # without this folder, no process of the copy records inputs
    if current != known:
        notes.remember(topic, current, notes.MONTH)


def _put_files_back(
    start: Start, tree: Tree, candidate: lookup.Candidate, logs: UnnamedLogs, unpacker: Unpacker
) -> None:
    """Make the outputs and logs that this node lacks."""
    state = candidate.state
    if not (state.inputs.outputs or logs.fds):
        return
    from ray_ckpt.lifecycle.outputs import any_absent, put_back

    if not (logs.fds or any_absent(state.inputs, start.launch)):
        return
    candidate.require_stored()  # a removed snapshot must leave no files
    with start.phases("files.put_back"):
        put_back(state, start.launch, tree.sandbox.settings["umask"], unpacker, logs.fds)
    try:
        logs.give_names()
    except OSError as error:
        raise _BeganTooEarly(f"cannot make a log file ({error}).") from None
