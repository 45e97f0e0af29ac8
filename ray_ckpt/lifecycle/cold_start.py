"""One attempt to start a replica cold: without a snapshot, and without capturing one."""

from contextlib import ExitStack, closing, suppress

from ray_ckpt.errors import NotCapturable, Unsupported
from ray_ckpt.gpu import devices
from ray_ckpt.lifecycle.outcomes import NeedsColdStart
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.native import library_path
from ray_ckpt.node import notes


def try_cold_start(start: Start, needed: NeedsColdStart) -> Replica | NeedsColdStart:
    """Return the replica, or ask for another attempt if the allocator library made this one fail.

    Any other error in the workload's initialisation or warm-up is raised.
    """
    start.reason = needed.reason
    libraries = _allocator_libraries(start) if needed.with_allocator else []
    with ExitStack() as on_failure:
        tree = on_failure.enter_context(closing(_new_tree(start, needed.with_sandbox)))
        start.open_network(tree)
        if not tree.private_network:
            start.workload.use_host_network()
        if tree.isolated:
            # The library that records inputs has no log here, so it records nothing. It is loaded
            # because it also links the host's temporary files into the sandbox's private TMPDIR.
            libraries.insert(0, library_path("trace"))
        tree.spawn(libraries, {})
        try:
            start.initialize(tree)
        except Exception as error:
            if not needed.with_allocator:
                _forget_allocator_conflict(start)
            if not note_allocator_conflict(start, tree, error):
                raise
        else:
            if not note_allocator_conflict(start, tree):
                on_failure.pop_all()
                return Replica(start, tree).activate("cold")
    return needed._replace(with_allocator=False)


def note_allocator_conflict(
    start: Start, tree: Tree, failure: Exception | None = None
) -> NotCapturable | None:
    """Return why the engine cannot run with the allocator library, if that is so.

    A note then makes the next cold starts on this node leave the library out.
    """
    conflict = devices.allocator_conflict(tree.sandbox.folder, failure)
    if conflict and start.key:
        notes.remember(_conflict_topic(start), conflict.problem, RETRY_SECONDS)
    return conflict


def _forget_allocator_conflict(start: Start) -> None:
    """The engine fails without the library too, so the library was not at fault."""
    from ray_ckpt.lifecycle import failed_capture

    notes.forget(_conflict_topic(start))
    failed_capture.forget(start)


def _allocator_libraries(start: Start) -> list[str]:
    """A cold engine needs these only to sleep fast. The driver alone copies GPU memory slowly."""
    if start.workload.can_suspend and not (start.key and notes.recall(_conflict_topic(start))):
        with suppress(Unsupported):
            return devices.preload(start.launch.env)
    return []


def _conflict_topic(start: Start) -> str:
    return f"allocator {start.key}"


def _new_tree(start: Start, with_sandbox: bool) -> Tree:
    # Without a snapshot, a sandbox is needed only for a private network.
    if with_sandbox and start.options.network == "private" and start.mode != "off":
        with suppress(Unsupported):
            return start.ready_tree()
    return start.new_tree(isolated=False)
