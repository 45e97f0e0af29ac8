"""This node's GPUs, as an engine with a given environment sees them.

A snapshot may be restored onto other GPUs than it was captured on. The driver is then given "pairs"
of an old and a new GPU UUID.
"""

import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ray_ckpt.errors import DriverRefusedRestore, NoRoom, NotCapturable, RestoreFailed, Unsupported
from ray_ckpt.gpu.nvml import Gpu, Nvml
from ray_ckpt.native import library_path
from ray_ckpt.node import kernel, notes

_FIRST_DRIVER_WITH_PAIRS = 580
_SETTLE_SECONDS = 1.0  # a process that has just ended takes a moment to give its memory back


class Devices:
    """The GPUs that CUDA_VISIBLE_DEVICES makes visible, and the models of the hidden ones."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._nvml = Nvml(env)
        self.version = self._nvml.driver_version()
        gpus = self._nvml.gpus()
        self.visible = _choose(gpus, env.get("CUDA_VISIBLE_DEVICES"))
        self.hidden = {gpu.uuid: gpu.model for gpu in gpus if gpu not in self.visible}

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.visible]

    def free(self) -> list[int]:
        return [self._nvml.free(uuid) for uuid in self.uuids]

    def require(self, needs: Mapping[int, int], purpose: str) -> None:
        """Raise NoRoom unless the bytes in `needs`, by the index of a visible GPU, are free."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        for index, need in needs.items():
            uuid = self.visible[index].uuid
            while (free := self._nvml.free(uuid)) < need:
                if time.monotonic() > deadline:
                    raise NoRoom(
                        f"{uuid} has {free >> 20} MiB free, and {purpose} needs {need >> 20} MiB.",
                        fix="Free some GPU memory and try again.",
                    )
                time.sleep(0.02)

    def pairs(self, visible: Sequence[str], hidden: Mapping[str, str]) -> list[tuple[str, str]]:
        """Return the pairs that move a snapshot with these GPUs to ours, or [] to give none.

        The driver wants a pair for every GPU of the node, including the hidden ones.
        """
        if (len(visible), len(hidden)) != (len(self.visible), len(self.hidden)):
            raise RestoreFailed(
                f"The snapshot was made with {len(visible)} of {len(visible) + len(hidden)} GPUs "
                f"visible, and here {len(self.visible)} of {len(self.visible) + len(self.hidden)} "
                "are.",
                fix="Restore it on a node like the one that made it.",
            )
        gone = sorted((uuid for uuid in hidden if uuid not in self.hidden), key=hidden.__getitem__)
        come = sorted((u for u in self.hidden if u not in hidden), key=self.hidden.__getitem__)
        pairs = [
            *zip(visible, self.uuids, strict=True),
            *zip(gone, come, strict=True),
            *((uuid, uuid) for uuid in hidden if uuid in self.hidden),
        ]
        # An older driver takes no pairs, and matches GPUs by position. The restored engine then
        # checks that it is on the right GPU.
        takes_pairs = int(self.version.partition(".")[0]) >= _FIRST_DRIVER_WITH_PAIRS
        moves = takes_pairs and any(old != new for old, new in pairs)
        return pairs if moves and not self.avoids_pairs() else []

    @contextmanager
    def restoring(self, pairs: Sequence[tuple[str, str]]) -> Iterator[None]:
        """Wrap the driver's restore, to learn whether later restores should go without pairs.

        Some drivers reject correct pairs. Given none, they match GPUs by position. If no GPU is
        hidden, that cannot reach another replica's GPU, so a note makes the next restore try it.
        If a restore fails without pairs too, they were not at fault and the note is dropped.
        """
        try:
            yield
        except RestoreFailed as error:
            if not pairs:
                notes.forget(self._no_pairs_topic)
            elif not self.hidden and isinstance(error, DriverRefusedRestore):
                notes.remember(self._no_pairs_topic, error.problem, notes.DAY)
            raise

    def avoids_pairs(self) -> bool:
        """Whether this node's driver has recently rejected pairs."""
        return bool(notes.recall(self._no_pairs_topic))

    @property
    def _no_pairs_topic(self) -> str:
        return f"no pairs {self.version} {self.uuids}"

    def facts(self) -> dict[str, str]:
        """Return the parts of the lookup key that describe the GPUs."""
        facts = {
            "NVIDIA driver": self.version,
            "GPU model": ", ".join(dict.fromkeys(gpu.model for gpu in self.visible)),
            "GPU count": f"{len(self.visible)} of {len(self.visible) + len(self.hidden)}",
        }
        if len(self.visible) > 1:
            facts["GPU links"] = _describe_links(self.links())
        return facts

    def links(self) -> dict[tuple[int, int], str]:
        """Return how each two visible GPUs are linked, by their indexes.

        NVML may take milliseconds for each pair, and eight GPUs have 28, so a note keeps them.
        """
        uuids = self.uuids
        topic = f"links {kernel.boot_id()} {self.version} {uuids}"
        links: dict[tuple[int, int], str] | None = notes.recall(topic)
        if links is None:
            pairs = itertools.combinations(range(len(uuids)), 2)
            links = {pair: self._nvml.link(uuids[pair[0]], uuids[pair[1]]) for pair in pairs}
            notes.remember(topic, links, notes.DAY)
        return links


def find(env: Mapping[str, str]) -> Devices | None:
    """Return the GPUs, or None if none is visible."""
    if env.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        gpus = Devices(env)
    except Unsupported:
        return None
    return gpus if gpus.visible else None


def facts(env: Mapping[str, str]) -> dict[str, str]:
    return gpus.facts() if (gpus := find(env)) else {}


def preload(env: Mapping[str, str]) -> list[str]:
    """Return the GPU libraries for the engine's LD_PRELOAD, of which the allocator is the first."""
    return [library_path("alloc"), library_path("staging")] if find(env) else []


def allocator_conflict(run_dir: str, failure: Exception | None = None) -> NotCapturable | None:
    """Return why an engine must be started again without the `preload` libraries, if it must.

    The allocator library leaves marker files in `run_dir`, the engine's $RAY_CKPT_RUN_DIR.
    `failure` is the error with which the engine's initialisation ended, if any.
    """
    if os.path.exists(os.path.join(run_dir, "cuda-ipc")):
        return NotCapturable(
            "It shares GPU memory between processes (CUDA IPC), which a snapshot cannot keep.",
            fix="Pass the data through host memory instead.",
        )
    if failure and os.path.exists(os.path.join(run_dir, "cuda-allocated")):
        return failed_under_allocator(f"{type(failure).__name__}: {failure}".splitlines()[0][:200])
    return None


def failed_under_allocator(how: str) -> NotCapturable:
    return NotCapturable(
        f"It failed under ray-ckpt's GPU allocator ({how}), and was started again without it.",
        fix="If that recurs, report it.",
    )


def _describe_links(links: Mapping[tuple[int, int], str]) -> str:
    """Return "NVLink" if all links are of that kind, or else "NVLink: 0-1; PCIe SYS: 0-2 1-2"."""
    pairs: dict[str, list[str]] = {}
    for (one, other), link in links.items():
        pairs.setdefault(link, []).append(f"{one}-{other}")
    if len(pairs) == 1:
        return next(iter(pairs))
    return "; ".join(f"{link}: {' '.join(names)}" for link, names in pairs.items())


def _choose(gpus: Sequence[Gpu], selection: str | None) -> list[Gpu]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: the list ends at its first invalid entry."""
    if selection is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.isascii() and entry.isdigit():
            matches = list(gpus[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in gpus if len(entry) > 4 and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen
