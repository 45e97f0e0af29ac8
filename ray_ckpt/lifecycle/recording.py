"""The steps of a capture that record the engine's inputs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_ckpt.errors import NotCapturable
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.inputs import collect, network, witness
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.inputs.events import PrivateShm
from ray_ckpt.inputs.inside import recorder
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.start import Start
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.sandbox.client import Supervisor
from ray_ckpt.sandbox.resources import Resources, Table

_SOURCES_SHOWN = 3


class Recording:
    """The recording of one engine, which must have been started with the recording library."""

    def __init__(self, start: Start, original: Tree) -> None:
        self._start = start
        self._original = original
        self._inputs: Inputs | None = None
        self._dump_began: int | None = None
        self._dumped_pids: set[int] = set()

    @property
    def inputs(self) -> Inputs:
        assert self._inputs is not None
        return self._inputs

    def refuse_unpinned_servers(self) -> None:
        """Raise if the engine took data from a server, and has no `version` or `depends_on`.

        `finish` checks that too, but only after the dump.
        """
        if not self._is_pinned():
            folder = self._original.recording_folder
            self._refuse_unseen(collect.servers_so_far(folder, self._start.launch))

    def survey(self) -> None:
        """Have each Python process log which files it needed, and what its objects have kept."""
        self._original.call_all(recorder.survey)

    def note_dump(self, resources: Resources) -> None:
        """Call just before the dump, so that the files that CRIU opens do not count as inputs."""
        self._dump_began = time.time_ns()
        self._dumped_pids = {process.pid for process in resources.table.processes}

    def finish(self, resources: Resources) -> Inputs:
        """End the recording. Raises if a snapshot with these inputs could be stale."""
        unseen = self._collect(resources)
        if self._start.fingerprint() != self._start.dependencies:
            raise InputsChanged(
                "something in depends_on changed while the engine was starting.",
                fix="A later start captures again.",
            )
        if not self._is_pinned():
            self._refuse_unseen(unseen)
        return self.inputs

    def inputs_so_far(self) -> Inputs | None:
        """After a failed capture, return what the engine had read, or None if that is unknown."""
        if not self._inputs:
            with suppress(Exception):
                self._collect(Resources(Table([], [], [])))
        return self._inputs

    def abandon(self) -> None:
        """End the recording in an engine that goes on without a snapshot."""
        collect.abandon(self._original.recording_folder, self._original.peers())
        self._original.sandbox.call(Supervisor.opened_files)

    @contextmanager
    def of_after_restore(self, copy: Tree) -> Iterator[None]:
        """Record a copy's after_restore(). Credentials that it reads again stop being inputs."""
        os.mkdir(copy.recording_folder)
        copy.call_all(recorder.start_afresh)
        yield
        launch = self._start.launch
        private = self._private_shm(copy)
        self._inputs = collect.without_renewed(self.inputs, copy.recording_folder, launch, private)
        copy.call_all(recorder.stop)

    def _collect(self, resources: Resources) -> list[str]:
        """Turn the log into inputs. Return the servers from which the engine took data."""
        tree = self._original
        peers = tree.peers()
        opened = tree.sandbox.call(Supervisor.opened_files)
        if self._dump_began and not isinstance(opened, str):
            opened = witness.without_criu(opened, self._dump_began, self._dumped_pids)
        processes = resources.table.processes  # empty after a capture that failed
        self._inputs, unseen = collect.collect(
            tree.recording_folder,
            self._start.launch,
            opened=opened,
            loaded=collect.stop(peers),
            mapped=resources.installed,
            private=self._private_shm(tree),
            only_python=not processes or len(peers) == len(processes),
            sent_packets=self._sent_packets(),
        )
        return unseen

    def _private_shm(self, tree: Tree) -> PrivateShm:
        device = os.stat(tree.sandbox.folder).st_dev
        temporary = tree.environment()["TMPDIR"]
        return PrivateShm(device, tree.sandbox.shared, temporary, self._start.launch.temporary)

    def _sent_packets(self) -> int | None:
        """Return how many packets have left the private network, or None if that is unknown."""
        tree = self._original
        if not tree.private_network:
            return None
        ours = os.readlink("/proc/self/ns/net")
        for pid in tree.host_pids():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") != ours:
                    return network.sent_packets(pid)
        return None

    def _is_pinned(self) -> bool:
        """Whether the user gave `version` or `depends_on`, which say when fetched data changes."""
        return self._start.options.version is not None or bool(self._start.options.depends_on)

    def _refuse_unseen(self, servers: list[str]) -> None:
        if sources := [*self._start.workload.sources(), *servers]:
            more = len(sources) - _SOURCES_SHOWN
            listed = ", ".join(sources[:_SOURCES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            raise NotCapturable(
                f"it took data from {listed} while it initialised, and a snapshot cannot tell when "
                "that changes.",
                fix=_advise_pinning,
            )


def _advise_pinning(front_end: FrontEnd) -> str:
    return (
        f"Add the {front_end.spell('version')} option and change it with the data, or name the "
        f"data's URL in the {front_end.spell('depends_on')} option."
    )
