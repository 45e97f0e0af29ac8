"""One attempt to start a replica cold: without a snapshot, and without capturing one."""

import signal
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ray_ckpt.errors import NotCapturable, Unsupported
from ray_ckpt.gpu import devices, preloads
from ray_ckpt.gpu.preloads import AllocatorUse, Preloads
from ray_ckpt.lifecycle.outcomes import NeedsColdStart
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.native import library_path
from ray_ckpt.node import notes


class AllocatorConflict(NamedTuple):
    reason: NotCapturable
    next_use: AllocatorUse


def try_cold_start(start: Start, needed: NeedsColdStart) -> Replica | NeedsColdStart:
    """Return the replica, or ask for another attempt if the allocator library made this one fail.

    Any other error in the workload's initialisation or warm-up is raised.
    """
    start.reason = needed.reason
    use = min(needed.allocator_use, _allocator_use(start))
    libraries, variables = _preloads(start, use)
    with ExitStack() as on_failure:
        tree = on_failure.enter_context(closing(_new_tree(start, needed.with_sandbox)))
        start.open_network(tree)
        if not tree.private_network:
            start.workload.use_host_network()
        if tree.isolated:
            # The library that records inputs has no log here, so it records nothing. It is loaded
            # because it also links the host's temporary files into the sandbox's private TMPDIR.
            libraries.insert(0, library_path("trace"))
        tree.spawn(libraries, variables)
        try:
            start.initialize(tree)
        except Exception as error:
            if needed.allocator_use <= AllocatorUse.NONE:
                _forget_allocator_conflict(start)
            if not (conflict := note_allocator_conflict(start, tree, use, error)):
                raise
        else:
            if not (conflict := note_allocator_conflict(start, tree, use)):
                on_failure.pop_all()
                return Replica(start, tree).activate("cold")
    return needed._replace(allocator_use=conflict.next_use)


def note_allocator_conflict(
    start: Start, tree: Tree, use: AllocatorUse, failure: Exception | None = None
) -> AllocatorConflict | None:
    """Return why the engine cannot run with this `use` of the allocator library, if that is so.

    A note then makes the next cold starts on this node begin with what is tried next.
    """
    # A library that has variables named like the driver's functions crashes beside our own.
    has_crashed = failure and tree.poll() == -signal.SIGSEGV and devices.find(tree.launch.env)
    if reason := devices.allocator_conflict(tree.sandbox.folder, failure):
        next_use = preloads.after_conflict(use, tree.sandbox.folder)
    elif has_crashed and use > AllocatorUse.NOT_LOADED:
        reason = devices.failed_under_allocator("it crashed")
        next_use = AllocatorUse.NOT_LOADED
    else:
        return None
    if start.key:
        notes.remember(_conflict_topic(start), next_use.name, RETRY_SECONDS)
    return AllocatorConflict(reason, next_use)


def _forget_allocator_conflict(start: Start) -> None:
    """Drop the notes that blame the allocator library, since the engine fails without it too."""
    from ray_ckpt.lifecycle import failed_capture

    notes.forget(_conflict_topic(start))
    failed_capture.forget(start)


def _allocator_use(start: Start) -> AllocatorUse:
    if start.key and (noted := notes.recall(_conflict_topic(start))):
        return AllocatorUse[noted]
    return AllocatorUse.ONLY_TORCH if start.workload.shares_gpu_memory else AllocatorUse.ALL


def _preloads(start: Start, use: AllocatorUse) -> Preloads:
    """A cold engine needs our GPU libraries only to sleep, which is slow without them."""
    if start.workload.can_suspend:
        with suppress(Unsupported):
            return preloads.for_sleep(start.launch.env, use)
    return Preloads([], {})


def _conflict_topic(start: Start) -> str:
    return f"allocator use {start.key}"


def _new_tree(start: Start, with_sandbox: bool) -> Tree:
    # Without a snapshot, a sandbox is needed only for a private network.
    if with_sandbox and start.options.network == "private" and start.mode != "off":
        with suppress(Unsupported):
            return start.ready_tree()
    return start.new_tree(isolated=False)
