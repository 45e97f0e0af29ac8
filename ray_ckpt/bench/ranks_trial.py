"""Captures, restores, puts to sleep and wakes several ranks, and checks their collectives.

`ray-ckpt doctor --gpus N` and `ray-ckpt bench --gpus N` both run this trial.
"""

import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from ray_ckpt.bench import ranks as model
from ray_ckpt.bench.measure import Gpu, Results, default_folder, host_facts, median_phases
from ray_ckpt.bench.trial import Setup, Trial
from ray_ckpt.errors import CheckpointError, NoRoom, RestoreFailed, Unsupported
from ray_ckpt.gpu import devices, nccl_library, nccl_settings, proof
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.gpu.staging import CONTEXT_SIZE

_SPARE_BYTES = 3 * CONTEXT_SIZE  # for the contexts of a rank and the loader, and NCCL's buffers


def require_gpus(env: Mapping[str, str], ranks: int) -> Devices:
    """Never let two ranks share a GPU, since a collective would fault it after a restore."""
    gpus = devices.find(env)
    if not gpus or len(gpus.visible) < ranks:
        raise Unsupported(
            f"{ranks} ranks need {ranks} GPUs, and this process sees "
            f"{len(gpus.visible) if gpus else 'none'}.",
            fix="Check CUDA_VISIBLE_DEVICES and the container's devices, or give a lower --gpus.",
        )
    return gpus


def require_nccl(env: Mapping[str, str]) -> str:
    if not (path := nccl_library.find(env)):
        raise Unsupported(
            "NCCL (libnccl.so.2) was not found.",
            fix="Run this command in the Python environment of your server.",
        )
    return path


def run(
    env: Mapping[str, str],
    ranks: int,
    size: int,
    *,
    runs: int,
    timeout: float,
    folder: Path | None = None,
    say: Callable[[str], None] = lambda step: None,
) -> Results:
    """Try the first GPUs that `env` makes visible, and have the node remember the outcome.

    The ranks have `size` bytes of weights in all, and their snapshot is in `folder` meanwhile.
    Each step has `timeout` seconds. The results are in seconds and bytes.
    """
    selection = ",".join(require_gpus(env, ranks).uuids[:ranks])
    env = {**env, "CUDA_VISIBLE_DEVICES": selection}
    library = require_nccl(env)
    gpus = Devices(env)
    # A rank that finds no GPU memory would look like a failure of the node, so check this first.
    gpus.require(dict.fromkeys(range(ranks), size // ranks + _SPARE_BYTES), "the trial")
    parent = os.path.abspath(folder or default_folder(size + ranks * _SPARE_BYTES))
    with tempfile.TemporaryDirectory(prefix="ray-ckpt-bench-", dir=parent) as scratch:
        setup = Setup(
            f"{model.__name__}:Ranks",
            size,
            f"{scratch}/store",
            arguments=(ranks, library),
            private_network=True,
            env=_engine_environment(env, scratch),
            timeout=timeout,
        )
        try:
            results = _measure(setup, runs, say)
        except CheckpointError as error:
            if not isinstance(error, NoRoom):
                proof.forget_pass(env, ranks)
            raise
    proof.remember_pass(env, ranks)
    host = host_facts() | gpus.facts() | {"NCCL": results.pop("NCCL")}
    sizes = {"weights": size, "all_reduce_bytes": model.timed_bytes(size, ranks)}
    return {"host": host, "ranks": ranks, "runs": runs, **sizes, **results}


def _engine_environment(env: Mapping[str, str], scratch: str) -> dict[str, str]:
    return {
        **env,
        **nccl_settings.FOR_SNAPSHOTS,
        **nccl_settings.ON_LOOPBACK,
        "RAY_CKPT_KEY": "",
        # In the node's own cache, the note of a failed capture would stop the next trial.
        "RAY_CKPT_CACHE_DIR": f"{scratch}/cache",
    }


def _measure(setup: Setup, runs: int, say: Callable[[str], None]) -> Results:
    """A Trial raises if its engine started cold, and the model's `infer` if a sum is wrong."""
    gpu = Gpu()
    say("Capturing")
    with closing(Trial(setup, "auto")) as captured:
        version = captured.ask("nccl_version")
        bandwidth = {"before the capture": captured.ask("original_bandwidth")}
    restores = []
    sleep_seconds = {}
    for run in range(runs):
        say(f"Restoring, {run + 1} of {runs}")
        gpu.used()  # this waits until the last engine's memory is free
        with closing(Trial(setup, "require")) as restored:
            restores.append(restored)
            _require_same(captured.result, restored.result, "restore")
            if run == 0:
                bandwidth["after the restore"] = restored.ask("bandwidth")
                sleep_seconds = {step: restored.ask(step) for step in ("sleep", "wake")}
                _require_same(captured.result, restored.ask("infer"), "wake")
                bandwidth["after the wake"] = restored.ask("bandwidth")
    seconds = {
        "initialisation": captured.phases["init"],
        "first start with its capture": captured.seconds,
        "restore": statistics.median(trial.seconds for trial in restores),
        **sleep_seconds,
    }
    phases = median_phases(trial.phases for trial in restores)
    return {"NCCL": version, "seconds": seconds, "bus_bandwidth": bandwidth, "phases": phases}


def _require_same(expected: list[str], found: list[str], step: str) -> None:
    if found != expected:
        raise RestoreFailed(f"The ranks have other weights after the {step}.", fix="Report this.")
