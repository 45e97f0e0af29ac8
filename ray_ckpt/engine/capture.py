"""Turns a warm engine into a snapshot, and proves it by restoring a copy."""

import os
import time
from contextlib import ExitStack, closing

from ray_ckpt.engine import lookup
from ray_ckpt.engine.replica import Replica
from ray_ckpt.engine.restore import restore
from ray_ckpt.engine.start import Start, log
from ray_ckpt.engine.state import State
from ray_ckpt.engine.tree import Tree
from ray_ckpt.errors import NoRoom, NotCapturable
from ray_ckpt.gpu import capture as gpu
from ray_ckpt.gpu import host as gpu_host
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.process import image, recording
from ray_ckpt.process.inspection import Holdings, inspect
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.device import Device
from ray_ckpt.snapshot.inputs import Inputs
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store.repository import Draft
from ray_ckpt.store.room import ram_headroom, show_size
from ray_ckpt.timing import Phases

COMPILE_SECONDS = 1500  # the first canary may be the model's first run


def spawn_recorded(start: Start, tree: Tree) -> None:
    """Start the engine, noting everything that its initialisation uses."""
    os.mkdir(f"{tree.sandbox.folder}/inputs")
    libraries = recording.preload()
    if not start.options.stock:
        libraries += gpu_host.preload(start.launch.env)
    tree.spawn(libraries, recording.environment(f"{tree.sandbox.run_dir}/inputs"))


def sandbox_at_fault(start: Start, tree: Tree) -> str | None:
    """Why an initialisation that failed here may succeed in a plain process."""
    folder, temporary = f"{tree.sandbox.folder}/inputs", tree.environment()["TMPDIR"]
    if path := recording.hidden_file(folder, start.launch, temporary):
        return (
            f"it needs {path}, and an engine has its own /dev/shm and temporary folder. "
            "Move the file to another folder, such as /dev/shm/models, and name it in full."
        )
    return None


class Capture:
    """One attempt on a warm tree. If `run` raises, `undo` makes the original serve again."""

    def __init__(self, start: Start, key: str, original: Tree) -> None:
        self._start, self._key, self._original = start, key, original
        self._draft: Draft | None = None
        self._quiet = False
        self._device: Device | None = None
        self._device_blobs: list[Blob] = []
        self._written: OpenBlobs | None = None

    def run(self) -> Replica:
        start, tree, phases = self._start, self._original, self._start.phases
        with phases("first canary"), tree.time_limit("canary()", NotCapturable, COMPILE_SECONDS):
            canary, canary_seconds = self._steady_canary()
        with phases("quiesce"):
            self._quiet = True
            with tree.time_limit("before_snapshot()", NotCapturable):
                start.workload.quiesce(tree)
            tree.call_all("ray_ckpt.engine.clone:shrink")
            peers = tree.peers()
            holdings = inspect(tree.sandbox, start.launch, [peer.pid for peer in peers])
            self._draft = draft = self._make_room(holdings, gpu.estimate(peers))

        self._written = OpenBlobs(draft)
        with phases("park"):
            parked = gpu.park(peers, self._written, start.launch.env, phases)
            self._device, self._device_blobs = parked
        holdings = inspect(tree.sandbox, start.launch)
        with phases("inputs"):
            folder = f"{tree.sandbox.folder}/inputs"
            inputs = recording.collect(folder, peers, start.launch, holdings.installed)
            if start.fingerprint() != start.dependencies:
                raise recording.InputsChanged(
                    "something in depends_on changed while the engine was starting. "
                    "A later start captures again."
                )
        process_image, blobs = self._dump(draft, holdings.installed)
        state = State(process_image, self._device, inputs, canary, canary_seconds)
        manifest = self._manifest(draft, state, [*blobs, *self._device_blobs], holdings)

        replica = self._prove(draft, manifest, holdings)
        self._warn(inputs)
        return replica

    def _steady_canary(self) -> tuple[str, float]:
        began = time.monotonic()
        first = self._start.workload.canary(self._original)
        if self._start.workload.canary(self._original) != first:
            raise NotCapturable(
                "canary() gave two different results, so it cannot vouch for a restore. "
                "Make it deterministic: greedy decoding, or a fixed seed."
            )
        return first, (time.monotonic() - began) / 2

    def _make_room(self, holdings: Holdings, device_bytes: int) -> Draft:
        _require_ram(holdings)
        # CRIU's raw image and the blobs made from it exist side by side for a moment.
        return self._start.repository.draft(self._key, 2 * holdings.size + device_bytes)

    def _dump(self, draft: Draft, recorded: set[str]) -> tuple[image.Image, list[Blob]]:
        start, tree = self._start, self._original
        holdings = inspect(tree.sandbox, start.launch)
        for sock in holdings.outbound:
            tree.sandbox.request("disconnect", sock.pid, sock.fd)
        if peers := sorted({sock.peer for sock in holdings.outbound}):
            log.warning(
                "%s: closed the connections to %s for the snapshot. A client that does not "
                "reconnect by itself belongs in after_restore().",
                start.workload.name,
                ", ".join(peers),
            )
        split = not start.options.stock
        dumped = image.dump(
            tree.sandbox, tree.main.pid, holdings, draft, str(draft.scratch), start.phases, split
        )
        # CRIU would find these by path, and nothing would check their content.
        after = inspect(tree.sandbox, start.launch)
        late = [file.path for name, (_, file) in after.held.items() if name not in holdings.held]
        if late := late + sorted(after.installed - recorded):
            raise NotCapturable(
                f"it opened {late[0]} during the capture. "
                "Stop background work in before_snapshot()."
            )
        return dumped

    def _manifest(self, draft: Draft, state: State, blobs: list[Blob], held: Holdings) -> Manifest:
        return Manifest(
            key=self._key,
            id=draft.id,
            name=self._start.workload.name,
            created=time.time(),
            identity=self._start.identity,
            inputs_digest=state.inputs.digest,
            facts={
                "processes": len(held.survey.processes),
                **(state.device.facts() if state.device else {}),
            },
            blobs=tuple(blobs),
            state=state.encode(),
        )

    def _prove(self, draft: Draft, manifest: Manifest, holdings: Holdings) -> Replica:
        """Restore a copy from what was written. It serves, and only then is the snapshot shown."""
        start = self._start
        _require_ram(holdings)
        with ExitStack() as always, ExitStack() as on_failure:
            snapshot = draft.finish(manifest)
            on_failure.callback(snapshot.close)
            copy = on_failure.enter_context(closing(start.new_tree()))
            loader = (
                always.enter_context(closing(Loader(start.launch.env))) if self._device else None
            )
            found = lookup.Found(start, snapshot, State.of(snapshot.manifest), checked=True)
            restore(start, copy, found, loader, "captured")
            lookup.note_verdict(manifest, held=True)
            with start.phases("publish"):
                replica = Replica(start, copy, snapshot, draft.publish())
            on_failure.pop_all()
        return replica

    def _warn(self, inputs: Inputs) -> None:
        start, name = self._start, self._start.workload.name
        unseen = ["the network"] * inputs.used_network + start.workload.sources()
        if unseen and start.options.version is None and not start.options.depends_on:
            log.warning(
                "%s used %s while it initialised, and a snapshot cannot tell when that "
                "content changes. Pin it with version= or depends_on=.",
                name,
                " and ".join(unseen),
            )
        if inputs.secret_names and start.repository.exposed:
            log.warning(
                "The snapshot of %s holds the value of %s, and its store is not sealed. "
                "Set RAY_CKPT_KEY.",
                name,
                ", ".join(inputs.secret_names),
            )

    def undo(self) -> None:
        start, tree = self._start, self._original
        if self._device and self._written:
            with closing(Loader(start.launch.env)) as loader:
                loader.load(self._device, self._device_blobs, self._written, Phases())
                loader.attach(tree.peers(), Phases())
        recording.abandon(f"{tree.sandbox.folder}/inputs", tree.peers())
        if self._quiet:
            with tree.time_limit("after_restore()", NotCapturable):
                start.workload.resume(tree, start.info("cold"))

    def discard(self) -> None:
        """Drop what this attempt still holds. A published snapshot stays."""
        if self._written:
            self._written.close()
        if self._draft:
            self._draft.abort()


def _require_ram(holdings: Holdings) -> None:
    if (free := ram_headroom()) < holdings.size:
        raise NoRoom(
            f"checking a snapshot takes a second copy of the process, {show_size(holdings.size)}, "
            f"and {show_size(free)} of RAM is free. Raise the memory limit, or capture with "
            "`ray-ckpt build` on a larger node."
        )
