"""Turns a warm engine into a snapshot, and checks it by restoring a copy."""

import time
from contextlib import ExitStack, closing
from functools import partial

from msgspec.structs import replace

from ray_ckpt.criu import image
from ray_ckpt.errors import EngineDied, NoRoom, NotCapturable
from ray_ckpt.front_end import if_hooks
from ray_ckpt.gpu import capture as gpu
from ray_ckpt.gpu import guard
from ray_ckpt.gpu.memory_save import gpu_users, ties_of
from ray_ckpt.gpu.nccl_settings import FOR_SNAPSHOTS
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.lifecycle import lookup, outputs, read_ahead, seeds
from ray_ckpt.lifecycle.inside import generators, process_state, prometheus
from ray_ckpt.lifecycle.model_id import model_id
from ray_ckpt.lifecycle.outcomes import NeedsSecondRun
from ray_ckpt.lifecycle.recording import Recording
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.restore import restore
from ray_ckpt.lifecycle.start import Start, log
from ray_ckpt.lifecycle.state import State
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import disk
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.randomness import plan as randomness
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.sandbox.client import Supervisor
from ray_ckpt.sandbox.resources import Resources, inspect
from ray_ckpt.sizes import show_size
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.snapshot.device import Device
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store.repository import Draft
from ray_ckpt.timing import Phases

COMPILE_SECONDS = 1500  # the first canary may be the model's first run
# The room that saved processes take in a draft, as a multiple of their size. The excess is for the
# pages that are moving out of CRIU's images into blobs.
_IMAGE_ROOM = 1.3


class Capture:
    """One capture of a warm engine. If `run` raises, `undo` lets the original serve instead."""

    def __init__(self, start: Start, original: Tree, replaces: tuple[str, ...]) -> None:
        assert start.key is not None
        self._start = start
        self._key = start.key
        self._original = original
        self._replaces = replaces  # the ids of the snapshots that failed to restore on this node
        self._draft: Draft | None = None
        self._quiesced = False
        self._canary = ""
        self._canary_seconds = 0.0
        self.recording = Recording(start, original)
        self._device: Device | None = None
        self._device_blobs: list[Blob] = []
        self._unused_gpu_bytes = 0
        self._written: OpenBlobs | None = None
        self._loss: EngineDied | None = None  # why the original cannot serve any more

    def run(self, earlier_seeds: set[int] | None) -> Replica | NeedsSecondRun:
        """Make the snapshot, and return the copy that was restored from it."""
        start = self._start
        tree = self._original
        phases = start.phases
        self.recording.refuse_unpinned_servers()
        step = start.if_hooks("canary()", otherwise="the canary")
        with phases("first canary"), tree.time_limit(step, NotCapturable, COMPILE_SECONDS):
            tree.call_all(generators.save)
            try:
                self._canary, self._canary_seconds = self._repeatable_canary()
            finally:
                tree.call_all(generators.restore)
        with phases("quiesce"):
            self._quiesced = True
            step = start.if_hooks("before_snapshot()", otherwise="pausing the server")
            with tree.time_limit(step, NotCapturable):
                start.workload.quiesce(tree)
            tree.call_all(prometheus.close_files)
        with phases("survey"):
            self.recording.survey()
            tree.call_all(process_state.prepare_for_dump)
            peers_on_gpu = tree.gpu_peers()
            # Ranks need a private network before anything else. If they lack one, leave it to
            # `inspect` to say that.
            if tree.private_network:
                guard.require_no_obstacle(ties_of(gpu_users(peers_on_gpu)))
            resources = inspect(tree.sandbox, start.launch, [peer.pid for peer in peers_on_gpu])
        with phases("seeds"):
            # This may ask for a second initialisation. It comes after `inspect`, so that none is
            # wasted on an engine that `inspect` refuses.
            if second_run := seeds.choose_generators(tree, start.launch, earlier_seeds):
                return second_run
        try:
            draft = self._save_gpu(peers_on_gpu, resources)
        except EngineDied as error:
            self._loss = error
            raise
        # The recording goes on through the dump, since a background thread may read until then.
        process_image, blobs, resources = self._dump(draft)
        with phases("inputs"):
            inputs = self.recording.finish(resources)
            contents, output_blobs = outputs.pack(inputs, start.launch, draft)
        state = State(
            process_image, self._device, inputs, contents, self._canary, self._canary_seconds
        )
        blobs += [*output_blobs, *self._device_blobs]
        manifest = self._manifest(draft, state, blobs, resources)

        return self._restore_copy(draft, manifest, resources)

    def _save_gpu(self, peers: list[Peer], resources: Resources) -> Draft:
        """Begin the snapshot, save the GPU memory in it, and take the processes off the GPU."""
        start = self._start
        env = start.launch.env
        estimate = gpu.estimate(peers, env, self._original.host_pids())
        added = [f"{name}={value}" for name, value in FOR_SNAPSHOTS.items() if name not in env]
        if estimate.uses_nccl and added:
            log.warning(
                "%s runs with %s, so that a snapshot can keep its NCCL communicators.",
                start.workload.name,
                " ".join(added),
            )
        self._unused_gpu_bytes = estimate.unused
        self._draft = self._new_draft(resources, estimate)
        self._written = OpenBlobs(self._draft)
        with start.phases("park"):
            saved = gpu.save(peers, self._written, env, start.phases, pack=True)
            self._device, self._device_blobs = saved
        return self._draft

    def _repeatable_canary(self) -> tuple[str, float]:
        """Run the canary twice. Return its result, and the seconds that one run takes."""
        began = time.monotonic()
        first = self._start.workload.canary(self._original)
        if self._start.workload.canary(self._original) != first:
            raise NotCapturable(
                "the canary gave two different results, so it cannot check a restore.",
                fix="Make it deterministic, with greedy decoding or a fixed seed.",
            )
        return first, (time.monotonic() - began) / 2

    def _new_draft(self, resources: Resources, estimate: gpu.Estimate) -> Draft:
        # The driver's copy of the GPU memory makes the original grow, and each copy has it too.
        processes = resources.size + estimate.by_driver
        _require_ram(estimate.by_driver + processes)
        size = int(_IMAGE_ROOM * processes) + estimate.stored
        return self._start.repository.draft(self._key, size)

    def _dump(self, draft: Draft) -> tuple[image.Image, list[Blob], Resources]:
        start = self._start
        tree = self._original
        tree.call_all(process_state.shrink)
        resources = inspect(tree.sandbox, start.launch)
        # Check again, now that the GPU memory is saved and the size of the driver's copy is known.
        _require_ram(int(resources.size * (_IMAGE_ROOM if disk.is_ram(draft.scratch) else 1)))
        for sock in resources.outbound:
            tree.sandbox.call(Supervisor.disconnect, sock.pid, sock.fd)
        if peers := sorted({sock.peer for sock in resources.outbound}):
            advice = start.if_hooks(
                "A client that does not reconnect by itself belongs in after_restore().",
                otherwise="The server must reconnect by itself.",
            )
            log.warning(
                "%s: closed the connections to %s for the snapshot. %s",
                start.workload.name,
                ", ".join(peers),
                advice,
            )
        scratch = str(draft.scratch)
        python = [peer.pid for peer in tree.peers()]
        plan = partial(randomness.renewals, resources, start.launch, python)
        self.recording.note_dump(resources)
        with image.keeping_held_files(tree.sandbox, resources):
            main = tree.main.pid
            process_image, blobs = image.dump(
                tree.sandbox, start.launch, main, resources, draft, scratch, start.phases, plan
            )
        # A file that was opened since the first inspection is not in the snapshot. A restore would
        # open it by its path, and nothing would check its content.
        after = inspect(tree.sandbox, start.launch)
        late = [file.path for name, (_, file) in after.held.items() if name not in resources.held]
        if late := late + sorted(after.installed - resources.installed):
            raise NotCapturable(
                f"it opened {late[0]} during the capture.",
                fix=if_hooks(
                    "Stop background work in before_snapshot().",
                    otherwise="Turn off the server's background work, or finish it in the warm-up.",
                ),
            )
        return process_image, blobs, resources

    def _manifest(
        self, draft: Draft, state: State, blobs: list[Blob], resources: Resources
    ) -> Manifest:
        return Manifest(
            key=self._key,
            id=draft.id,
            name=self._start.workload.name,
            replaces=self._replaces,
            application=self._start.workload.application,
            model_id=model_id(self._start, state.inputs),
            created=time.time(),
            identity=self._start.identity,
            inputs_digest=state.inputs.digest,
            facts={
                "processes": len(resources.table.processes),
                "cold_start_ms": self._start.cold_start_ms(),
                **(state.device.facts() if state.device else {}),
                **({"gpu_unused_bytes": self._unused_gpu_bytes} if state.device else {}),
            },
            blobs=tuple(blobs),
            state=state.encode(),
        )

    def _restore_copy(self, draft: Draft, manifest: Manifest, resources: Resources) -> Replica:
        """Restore a copy from what was written, and publish the snapshot only if that works."""
        start = self._start
        with ExitStack() as always, ExitStack() as on_failure:
            with start.phases("hash"):
                snapshot = draft.finish(manifest)
            on_failure.callback(snapshot.close)
            _require_ram(resources.size)  # only now, since `finish` deletes CRIU's raw image
            copy = on_failure.enter_context(closing(start.new_tree()))
            loader = (
                always.enter_context(closing(Loader(start.launch.env))) if self._device else None
            )
            candidate = lookup.Candidate(
                start, snapshot, State.of(snapshot.manifest), is_checked=True
            )
            restore(start, copy, candidate, loader, "captured", self.recording.of_after_restore)
            inputs = self.recording.inputs
            used_ranges = read_ahead.record(copy.sandbox, resources.installed)
            state = replace(candidate.state, inputs=inputs, used_ranges=used_ranges)
            draft.revise(state.encode(), inputs.digest)
            lookup.remember_check(manifest, passed=True)
            with start.phases("publish"):
                replica = Replica(start, copy, snapshot, draft.publish())
            on_failure.pop_all()
        return replica

    def undo(self) -> None:
        """Undo the steps that `run` took. Raises if the original then must not serve."""
        start = self._start
        tree = self._original
        if self._loss:  # after the loss of one rank, the others would wait for ever in the canary
            raise self._loss
        if self._device and self._written:
            with closing(Loader(start.launch.env)) as loader:
                loader.load(self._device, self._device_blobs, self._written, Phases())
                loader.attach((tree.gpu_peer(it.pid) for it in self._device.processes), Phases())
        self.recording.abandon()
        if self._quiesced:
            tree.call_all(prometheus.open_files)
            step = start.if_hooks("after_restore() and canary()", otherwise="the canary")
            with tree.time_limit(step, NotCapturable, 10 * self._canary_seconds):
                start.workload.resume(tree, start.info("cold"))
                tree.call_all(generators.save)
                if start.workload.canary(tree) != self._canary:
                    raise NotCapturable("its canary's result has changed, so it is started again.")
                tree.call_all(generators.restore)

    def close(self) -> None:
        """Close this capture's files, and delete the snapshot unless it was published."""
        if self._written:
            self._written.close()
        if self._draft:
            self._draft.abort()


def _require_ram(size: int) -> None:
    if (free := ram_headroom()) < size:
        raise NoRoom(
            f"making and checking a snapshot takes {show_size(size)} for copies of the processes, "
            f"and {show_size(free)} of RAM is free.",
            fix="Raise the memory limit, or capture with `ray-ckpt build` on a larger node.",
        )
