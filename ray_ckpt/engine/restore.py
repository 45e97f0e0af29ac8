"""Brings a snapshot back: the process tree and device memory at once, then the checks."""

import os
from collections.abc import Callable
from contextlib import nullcontext

from ray_ckpt.engine.info import CheckpointInfo, Origin
from ray_ckpt.engine.lookup import Found
from ray_ckpt.engine.start import Start
from ray_ckpt.engine.state import State
from ray_ckpt.engine.tree import Tree
from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.process import criu, image
from ray_ckpt.snapshot import inputs
from ray_ckpt.store import memory
from ray_ckpt.store.repository import Snapshot

_CLONE = "ray_ckpt.engine.clone"
_MONTH = 30 * 86400


def restore(
    start: Start, tree: Tree, found: Found, loader: Loader | None, origin: Origin
) -> CheckpointInfo:
    """Fill the empty `tree`, and return once it has passed its canary."""
    snapshot, state = found.snapshot, found.state
    phases, manifest = start.phases, snapshot.manifest

    def load() -> None:
        found.confirm()  # first, or an outdated snapshot would take GPU memory from others
        if loader and state.device:
            device_blobs = [blob for blob in manifest.blobs if blob.kind == "device"]
            loader.load(state.device, device_blobs, snapshot, phases)

    snapshot.prefetch()
    if found.checked:
        load()
        _restore_processes(start, tree, snapshot, state, meanwhile=lambda: None)
    else:
        _restore_processes(start, tree, snapshot, state, meanwhile=load)
    # The driver cannot start before the pages are in. From RAM, both want every core.
    in_ram = snapshot.tier == "ram"
    with phases("pages"), loader.giving_way() if loader and in_ram else nullcontext():
        local = snapshot.tier != "store"
        image.release(tree.sandbox, state.image, manifest.blobs, snapshot, local=local)
    tree.found(state.image.main)
    if loader and state.device:
        with phases("gpu"):
            loader.attach(tree.peers(), phases, disposable=True)

    with tree.time_limit("after_restore() and canary()", RestoreFailed, 10 * state.canary_seconds):
        with phases("hooks"):
            if moved := inputs.moves(state.inputs, start.launch):
                tree.call_all("ray_ckpt.process.relocation:relocate", moved)
            changes = tree.main.call(f"{_CLONE}:environment_changes", tree.environment())
            tree.call_all(f"{_CLONE}:adopt", changes, os.urandom(32))
            start.open_network(tree)
            start.workload.resume(tree, start.info(origin, tier=snapshot.tier, size=manifest.size))
        with phases("canary"):
            tree.call_all(f"{_CLONE}:keep_generators")
            if start.workload.canary(tree) != state.canary:
                raise RestoreFailed(
                    "the canary's result differs from the one at capture. If it depends on the "
                    "time, the host or chance, change canary()."
                )
            tree.call_all(f"{_CLONE}:put_back_generators")
    return start.info(origin, tier=snapshot.tier, size=manifest.size)


def _restore_processes(
    start: Start, tree: Tree, snapshot: Snapshot, state: State, meanwhile: Callable[[], None]
) -> None:
    with start.phases("sandbox"):
        tree.sandbox.wait_until_ready()
    program = criu.find()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        topic = f"kernel {boot.read().strip()} {program} {tree.private_network}"
    known = bytes.fromhex(memory.recall(topic) or "")
    try:
        learnt = image.restore(
            tree.sandbox,
            state.image,
            snapshot.manifest.blobs,
            snapshot,
            launch=start.launch,
            kernel_facts=known,
            phases=start.phases,
            meanwhile=meanwhile,
        )
    except image.CriuFailed as error:
        criu.checked_version(program)
        kept = start.repository.keep_log(snapshot.manifest.key, error.log)
        raise RestoreFailed(f"{error}." + (f" Its log is in {kept}." if kept else "")) from None
    if learnt != known:
        memory.remember(topic, learnt.hex(), _MONTH)
