"""Brings a snapshot back: the process tree and device memory at once, then the checks."""

import marshal
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from typing import TYPE_CHECKING

from ray_ckpt.criu import command as criu
from ray_ckpt.criu import image
from ray_ckpt.criu.packing import Unpacker
from ray_ckpt.criu.page_fill import PageFill
from ray_ckpt.errors import ConfigError, Damaged, NoRoom, RestoreFailed, StoreError, Unsupported
from ray_ckpt.gpu.devices import PairsRejected
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.lifecycle import lookup
from ray_ckpt.lifecycle.info import Origin
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start, log, translated
from ray_ckpt.lifecycle.state import State
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import notes
from ray_ckpt.rpc.calls import Unimported
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.device import Device
from ray_ckpt.store.repository import Snapshot
from ray_ckpt.timing import Phases

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.inside import clone, generators, relocation
else:
    clone = Unimported("ray_ckpt.lifecycle.inside.clone")
    generators = Unimported("ray_ckpt.lifecycle.inside.generators")
    relocation = Unimported("ray_ckpt.lifecycle.inside.relocation")

_MONTH = 30 * 86400


def start_restored(start: Start) -> Replica:
    """Look a snapshot up and restore it. Raises the reason if that cannot be done."""
    with suppress(lookup.Outdated, PairsRejected):
        return _find_and_restore(start, defer_check=True)
    return _find_and_restore(start, defer_check=False)


def _find_and_restore(start: Start, defer_check: bool) -> Replica:
    loader: Loader | None = None

    def start_loader(state: State) -> None:
        nonlocal loader
        if state.device and not loader:  # its CUDA context takes longer than our checks
            loader = always.enter_context(closing(Loader(start.launch.env)))

    with ExitStack() as always, ExitStack() as on_failure:
        with start.phases("lookup"):
            criu.find()
            tree = on_failure.enter_context(closing(start.new_tree()))
            candidate = lookup.find(start, start.identify(), start_loader, defer_check)
        snapshot = on_failure.enter_context(closing(candidate.snapshot))
        try:
            restore(start, tree, candidate, loader, "restored")
            replica = Replica(start, tree, snapshot).activate("restored")
        except (lookup.Outdated, PairsRejected):
            raise
        except Exception as error:
            candidate.confirm()  # an outdated snapshot is a miss, whatever else went wrong
            lookup.require_stored(snapshot)
            _discard_or_avoid(start, snapshot, error)
            raise
        on_failure.pop_all()
        return replica


def _discard_or_avoid(start: Start, snapshot: Snapshot, error: Exception) -> None:
    """After a failed restore: discard the snapshot, or have this node avoid it for a while."""
    if isinstance(error, ConfigError | NoRoom | StoreError | Unsupported):
        return  # these are quick to detect again, and may be temporary
    topic = lookup.failure_topic(start, snapshot.manifest)
    if not isinstance(error, Damaged):
        notes.remember(topic, str(translated(error, RestoreFailed)), RETRY_SECONDS)
        manifest = snapshot.manifest
        start.attempted[manifest.id] = start.failed[manifest.id] = manifest
    elif snapshot.confirms_damage():
        snapshot.discard()
    else:
        why = (
            f"{str(error).rstrip('.')}. A second reading did not confirm that, so the "
            f"snapshot stays. {lookup.MISREAD}"
        )
        notes.remember(topic, why, RETRY_SECONDS)
        raise RestoreFailed(why) from error


def restore(
    start: Start,
    tree: Tree,
    candidate: lookup.Candidate,
    loader: Loader | None,
    origin: Origin,
    record_hooks: Callable[[Tree], AbstractContextManager[None]] | None = None,
) -> None:
    """Fill the empty `tree`, and return once it has passed its canary.

    A capture passes `record_hooks`, to learn what its copy reads in `after_restore`.
    """
    snapshot, state = candidate.snapshot, candidate.state
    phases, manifest = start.phases, snapshot.manifest

    def load() -> None:
        candidate.confirm()  # first, or an outdated snapshot would take GPU memory from others
        if loader and state.device:
            device_blobs = [blob for blob in manifest.blobs if blob.kind == "device"]
            loader.load(state.device, device_blobs, snapshot, phases)

    snapshot.prefetch()
    # The driver takes longest for processes with GPU memory, so it begins with them.
    first = [it.pid for it in state.device.processes if it.regions] if state.device else []
    local = snapshot.tier != "store"
    pages = PageFill(tree.sandbox, state.image, manifest.blobs, snapshot, local=local, first=first)
    if candidate.checked:
        load()
        _restore_processes(start, tree, snapshot, state, meanwhile=lambda: None)
    else:
        with phases("sandbox"):  # the check may outlast CRIU, and the fill need not wait for it
            pages.queue()
        _restore_processes(start, tree, snapshot, state, meanwhile=load)
    with phases("store"):  # it was asked during the lookup, and nothing has run yet
        lookup.require_stored(snapshot)
    _fill_and_attach(tree, candidate, pages, loader, phases)

    with tree.time_limit("after_restore() and canary()", RestoreFailed, 10 * state.canary_seconds):
        with phases("hooks"):
            _adopt_launch(start, tree, state, stop_recording=record_hooks is None)
            start.open_network(tree)
            with record_hooks(tree) if record_hooks else nullcontext():
                start.workload.resume(tree, start.info(origin, snapshot))
        with phases("canary"):
            tree.call_all(generators.save)
            if start.workload.canary(tree) != state.canary:
                raise RestoreFailed(
                    "the canary's result differs from the one at capture. If it depends on the "
                    "time, the host or chance, change canary()."
                )
            tree.call_all(generators.restore)


def _fill_and_attach(
    tree: Tree, candidate: lookup.Candidate, pages: PageFill, loader: Loader | None, phases: Phases
) -> None:
    """Give the stopped processes their pages, let them run, and give them their GPU state."""
    state = candidate.state
    # The driver waits for the pages. From RAM, their fill and the transfer compete for cores.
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
    from ray_ckpt.inputs.check import changed_exclusions, moves

    if moved := moves(state.inputs, start.launch):
        tree.call_all(relocation.relocate, moved)
    with open(f"{tree.sandbox.folder}/environment", "rb") as file:
        then, now = marshal.load(file), tree.environment()
    changes = {k: (then.get(k), now.get(k)) for k in {*then, *now} if then.get(k) != now.get(k)}
    umasks = state.image.settings["umask"], tree.sandbox.settings["umask"]
    tree.call_all(clone.adopt, changes, umasks, os.urandom(32), stop_recording)
    if names := changed_exclusions(state.inputs, start.launch):
        log.warning(
            "%s was restored although what it read at capture has changed: %s. "
            "If it keeps such a value, read it again in after_restore().",
            start.workload.name,
            ", ".join(names),
        )


def _restore_processes(
    start: Start, tree: Tree, snapshot: Snapshot, state: State, meanwhile: Callable[[], None]
) -> None:
    with start.phases("sandbox"):
        tree.sandbox.wait_until_ready()
    program = criu.find()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        topic = f"kernel {boot.read().strip()} {program} {tree.private_network}"
    known = bytes.fromhex(notes.recall(topic) or "")

    # The dump may have caught a thread with the log of inputs open, so CRIU must find one.
    os.makedirs(tree.recording_folder)
    os.mknod(f"{tree.recording_folder}/log", 0o600)

    def put_outputs_back(unpacker: Unpacker) -> None:
        if state.inputs.outputs:
            from ray_ckpt.lifecycle.outputs import any_absent, put_back

            if any_absent(state.inputs, start.launch):  # a removed snapshot must leave no files
                lookup.require_stored(snapshot)
            put_back(state, start.launch, tree.sandbox.settings["umask"], unpacker)

    try:
        current = image.restore(
            tree.sandbox,
            state.image,
            snapshot.manifest.blobs,
            snapshot,
            launch=start.launch,
            kernel_facts=known,
            phases=start.phases,
            unpacked=put_outputs_back,
            meanwhile=meanwhile,
        )
    except image.CriuFailed as error:
        criu.checked_version(program)
        kept = start.repository.keep_log(snapshot.manifest.key, error.log)
        raise RestoreFailed(f"{error}." + (f" Its log is in {kept}." if kept else "")) from None
    os.unlink(f"{tree.recording_folder}/log")
    os.rmdir(tree.recording_folder)  # which ends the recording in every process of the copy
    if current != known:
        notes.remember(topic, current.hex(), _MONTH)
