"""Starts a replica with no snapshot and no capture."""

from contextlib import ExitStack, suppress

from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu import devices
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.start import RETRY_SECONDS, Start
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.native import library_path
from ray_ckpt.node import notes


def start_cold(start: Start, *, sandbox: bool = True, allocator: bool = True) -> Replica:
    libraries = _allocator_libraries(start) if allocator else []
    with ExitStack() as on_failure:
        tree = _new_tree(start, sandbox)
        on_failure.callback(tree.close)
        start.open_network(tree)
        if not tree.private_network:
            start.workload.use_host_network()
        # With no log to write to, the recorder only shows the host's temporary files.
        tree.spawn([library_path("trace")] * tree.isolated + libraries, {})
        try:
            start.initialize(tree)
        except Exception as error:
            if not allocator:
                _forget_conflict(start)
            if not allocator_conflict(start, tree, error):
                raise
        else:
            if not allocator_conflict(start, tree):
                on_failure.pop_all()
                return Replica(start, tree).activate("cold")
    return start_cold(start, sandbox=sandbox, allocator=False)


def allocator_conflict(start: Start, tree: Tree, failure: Exception | None = None) -> str | None:
    """Why the engine cannot run with the allocator library. Later cold starts leave it out."""
    if (why := devices.allocator_conflict(tree.sandbox.folder, failure)) and start.key:
        notes.remember(_conflict_topic(start), why, RETRY_SECONDS)
    return why


def _forget_conflict(start: Start) -> None:
    """It fails without the library too, so the fault is its own and the next start may capture."""
    from ray_ckpt.lifecycle import failed_capture

    notes.remember(_conflict_topic(start), "", 0)
    failed_capture.forget(start)


def _allocator_libraries(start: Start) -> list[str]:
    """Without them, `suspend` leaves all GPU memory to the driver's slow copy."""
    if start.workload.can_suspend and not (start.key and notes.recall(_conflict_topic(start))):
        with suppress(Unsupported):
            return devices.preload(start.launch.env)
    return []


def _conflict_topic(start: Start) -> str:
    return f"allocator {start.key}"


def _new_tree(start: Start, sandbox: bool) -> Tree:
    # Without a snapshot, a sandbox is needed only for a private network.
    if sandbox and start.options.network == "private" and start.mode != "off":
        with suppress(Unsupported):
            return start.ready_tree()
    return start.new_tree(isolated=False)
