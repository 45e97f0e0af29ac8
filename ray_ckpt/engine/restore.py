"""Brings a snapshot back: the process tree and device memory at once, then the checks."""

import os

from ray_ckpt.engine.info import CheckpointInfo, Origin
from ray_ckpt.engine.start import Start
from ray_ckpt.engine.state import State
from ray_ckpt.engine.tree import Tree
from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.process import criu, image
from ray_ckpt.snapshot import inputs
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import memory
from ray_ckpt.store.repository import Snapshot

_CLONE = "ray_ckpt.engine.clone"
_MONTH = 30 * 86400


def restore(
    start: Start,
    tree: Tree,
    snapshot: Snapshot,
    state: State,
    loader: Loader | None,
    origin: Origin,
) -> CheckpointInfo:
    """Fill the empty `tree`, and return once it has passed its canary."""
    phases, manifest = start.phases, snapshot.manifest
    snapshot.prefetch()
    if loader and state.device:
        device_blobs = [blob for blob in manifest.blobs if blob.kind == "device"]
        loader.load(state.device, device_blobs, snapshot, phases)
    _restore_processes(start, tree, manifest, snapshot, state)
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
    start: Start, tree: Tree, manifest: Manifest, snapshot: Snapshot, state: State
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
            manifest.blobs,
            snapshot,
            launch=start.launch,
            kernel_facts=known,
            phases=start.phases,
        )
    except image.CriuFailed as error:
        criu.checked_version(program)
        kept = start.repository.keep_log(manifest.key, error.log)
        raise RestoreFailed(f"{error}." + (f" Its log is in {kept}." if kept else "")) from None
    if learnt != known:
        memory.remember(topic, learnt.hex(), _MONTH)
    tree.found(state.image.main)
