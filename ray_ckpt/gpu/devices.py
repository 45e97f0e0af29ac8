"""This host's GPUs, as an engine started under some environment sees them."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ray_ckpt.errors import NoRoom, RestoreFailed, Unsupported
from ray_ckpt.gpu.nvml import Gpu, Nvml
from ray_ckpt.native import library_path
from ray_ckpt.node import notes

_PAIRS_SINCE = 580
_SETTLE_SECONDS = 1.0  # a process that has just ended takes a moment to give its memory back
_DAY = 86400


class PairsRejected(RestoreFailed):
    """The driver refused the GPU pairs. Another attempt goes without them."""


class Devices:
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
        """Raise NoRoom unless each visible GPU, by index, has so many bytes free."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        for index, need in needs.items():
            uuid = self.visible[index].uuid
            while (free := self._nvml.free(uuid)) < need:
                if time.monotonic() > deadline:
                    raise NoRoom(
                        f"{uuid} has {free >> 20} MiB free, and {purpose} needs {need >> 20} MiB. "
                        "Free some GPU memory and try again."
                    )
                time.sleep(0.02)

    def pairs(self, visible: Sequence[str], hidden: Mapping[str, str]) -> list[tuple[str, str]]:
        """Old and new UUIDs that move a checkpoint to our visible GPUs; none if nothing moves.

        The driver wants a whole permutation, with the GPUs that the engine could not see.
        """
        if (len(visible), len(hidden)) != (len(self.visible), len(self.hidden)):
            raise RestoreFailed(
                f"The snapshot was made with {len(visible)} of {len(visible) + len(hidden)} GPUs "
                f"visible, and here {len(self.visible)} of {len(self.visible) + len(self.hidden)} "
                "are. Restore it on a node like the one that made it."
            )
        gone = sorted((uuid for uuid in hidden if uuid not in self.hidden), key=hidden.__getitem__)
        come = sorted((u for u in self.hidden if u not in hidden), key=self.hidden.__getitem__)
        pairs = [
            *zip(visible, self.uuids, strict=True),
            *zip(gone, come, strict=True),
            *((uuid, uuid) for uuid in hidden if uuid in self.hidden),
        ]
        # An older driver takes no pairs and goes by position. The engine checks which GPU it is on.
        takes_pairs = int(self.version.partition(".")[0]) >= _PAIRS_SINCE
        moves = takes_pairs and any(old != new for old, new in pairs)
        return pairs if moves and not notes.recall(self._no_pairs_topic) else []

    @contextmanager
    def restoring(self, pairs: Sequence[tuple[str, str]]) -> Iterator[None]:
        """Some drivers reject correct pairs. Without any, they place GPUs by position.

        That cannot reach another replica's GPU if none is hidden, so it is then worth a try.
        """
        try:
            yield
        except RestoreFailed as error:
            if not pairs:
                notes.remember(self._no_pairs_topic, "", 0)
            elif not self.hidden and "cuCheckpointProcessRestore failed" in str(error):
                notes.remember(self._no_pairs_topic, str(error), _DAY)
                raise PairsRejected(str(error)) from None
            raise

    @property
    def _no_pairs_topic(self) -> str:
        return f"no pairs {self.version} {self.uuids}"

    def facts(self) -> dict[str, str]:
        """What must be equal for a snapshot to be restored."""
        return {
            "NVIDIA driver": self.version,
            "GPU model": ", ".join(dict.fromkeys(gpu.model for gpu in self.visible)),
            "GPU count": f"{len(self.visible)} of {len(self.visible) + len(self.hidden)}",
        }


def find(env: Mapping[str, str]) -> Devices | None:
    """None without a visible GPU."""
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
    """The libraries for the engine's LD_PRELOAD."""
    if not (gpus := find(env)):
        return []
    return list(map(library_path, ["alloc", "staging"] + ["peers"] * (len(gpus.visible) > 1)))


def allocator_conflict(run_dir: str, failure: Exception | None = None) -> str | None:
    """Why the engine with this $RAY_CKPT_RUN_DIR must be started again without `preload`."""
    if os.path.exists(os.path.join(run_dir, "cuda-ipc")):
        return (
            "It shares GPU memory between processes (CUDA IPC), which a snapshot cannot keep. "
            "Pass the data through host memory instead."
        )
    if failure and os.path.exists(os.path.join(run_dir, "cuda-allocated")):
        said = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
        return (
            f"It failed under ray-ckpt's GPU allocator ({said}), and was started again without. "
            "If that recurs, report it."
        )
    return None


def _choose(gpus: Sequence[Gpu], selection: str | None) -> list[Gpu]:
    """CUDA's reading of CUDA_VISIBLE_DEVICES: the list ends at the first entry that is wrong."""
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
