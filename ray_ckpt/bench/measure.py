"""One run of `ray-ckpt bench`: a cold start, ray-ckpt's restore, and a stock restore.

"Stock" means that the driver's own checkpoint and plain CRIU move all memory.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from ray_ckpt import __version__
from ray_ckpt.bench import link
from ray_ckpt.bench.trial import Setup, Trial
from ray_ckpt.errors import CheckpointError, NoRoom, RestoreFailed
from ray_ckpt.gpu import devices
from ray_ckpt.node import limits
from ray_ckpt.node.disk import free_space
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.sizes import show_size
from ray_ckpt.store.repository import Repository

Results = dict[str, Any]
# The phases from having a CUDA context to having loaded and verified all GPU memory: making
# the ring of transfer buffers, copying through it, and verifying the checksums.
LOADING = ("gpu.ring", "gpu.fill", "gpu.check")
# Room for a process that has imported torch, its snapshot, and the restore that verifies it.
_PROCESS_BYTES = 6 << 30


def measure(setup: Setup, runs: int, stock: bool, say: Callable[[str], None]) -> Results:
    """Return results in seconds and bytes. The cold start and the stock restore run only once."""
    facts = devices.facts(os.environ)
    gpu = Gpu() if facts else None
    results: Results = {"host": host_facts() | facts, "weights": setup.size, "runs": runs}
    if gpu:
        results["pinned_copy_rate"] = link.rates()[0]
    say("Starting cold")
    with closing(Trial(replace(setup, method="plain"), "off")) as cold:
        results["cold"] = {"seconds": cold.seconds, **_steady_state(cold, gpu)}
    results["restored"] = _time_restores(setup, runs, gpu, say)
    if stock:
        try:
            # The weights are in RAM once in the driver, twice in the snapshot's files, and once
            # in the restore that verifies the snapshot.
            if (free := ram_headroom()) < 4 * setup.size:
                raise NoRoom(f"It needs the weights in RAM four times; {show_size(free)} is free.")
            results["stock"] = _time_restores(replace(setup, method="stock"), 1, gpu, say)
            results["speedup"] = results["stock"]["seconds"] / results["restored"]["seconds"]
        except CheckpointError as error:
            results["stock_skipped"] = str(error)
    if rate := results["restored"].get("transfer_rate"):
        results["share_of_link"] = rate / results["pinned_copy_rate"]
    return results


def host_facts() -> Results:
    """Users publish these, so they must not include a name, an address or a path."""
    return {"ray-ckpt": __version__, "kernel": os.uname().release, "cores": limits.cores()}


def default_folder(size: int) -> str:
    """A folder in RAM if the snapshot fits there, and otherwise the temporary folder."""
    fits = os.path.isdir("/dev/shm") and free_space("/dev/shm") > size + _PROCESS_BYTES
    return "/dev/shm" if fits else tempfile.gettempdir()


class Gpu:
    """Measures the memory in use on the visible GPUs, beyond what was in use at the start."""

    def __init__(self) -> None:
        self._host = devices.Devices(os.environ)
        self._idle = sum(self._host.free())

    def used(self) -> int:
        """Waits for a reading of 0 or a steady one, since freeing memory takes a moment."""
        readings = [self._idle - sum(self._host.free())]
        while readings[-1] and readings[-12:] != readings[-1:] * 12 and len(readings) < 200:
            time.sleep(0.05)
            readings.append(self._idle - sum(self._host.free()))
        return readings[-1]


def _time_restores(setup: Setup, runs: int, gpu: Gpu | None, say: Callable[[str], None]) -> Results:
    with tempfile.TemporaryDirectory(prefix="ray-ckpt-bench-", dir=setup.store) as store:
        setup = replace(setup, store=store)
        say(f"Capturing ({setup.method})")
        with closing(Trial(setup, "auto")) as captured:
            (manifest,) = Repository(store, {}).manifests()
        results: Results = {"snapshot": manifest.size, **manifest.facts}
        results["capture"] = {"seconds": captured.seconds, "phases": captured.phases}
        trials, extra_ram = [], []
        for run in range(runs):
            say(f"Restoring ({setup.method}), {run + 1} of {runs}")
            if gpu:
                gpu.used()
            with closing(Trial(setup, "require")) as trial:
                if trial.result != captured.result:
                    raise RestoreFailed(f"The result was {captured.result}, and is {trial.result}.")
                trials.append(trial)
                extra_ram.append(max(trial.peak_ram - trial.ask("resident"), 0))
                if run == 0:
                    results |= _steady_state(trial, gpu) | _check_allocator(trial, gpu)
    results |= {
        "seconds": statistics.median(trial.seconds for trial in trials),
        "each": [trial.seconds for trial in trials],
        "phases": median_phases(trial.phases for trial in trials),
        "tier": trials[0].tier,
        "extra_host_memory": max(extra_ram),
    }
    if gpu:
        results["gpu_memory_after_shutdown"] = gpu.used()
    device = [blob for blob in manifest.blobs if blob.kind == "device"]
    if unpacked := sum(len(blob.stored_sizes()) * blob.chunk_size for blob in device):
        loading = (sum(trial.phases[name] for name in LOADING) for trial in trials)
        results["transfer_rate"] = unpacked / statistics.median(loading)
        results["capture_rate"] = unpacked / (captured.phases["gpu.save"] + captured.phases["hash"])
        results["stored_share"] = sum(blob.size for blob in device) / unpacked
    elif staged := manifest.facts.get("gpu_driver_bytes"):
        results["capture_rate"] = int(staged) / captured.phases["gpu.checkpoint"]
    return results


def _steady_state(trial: Trial, gpu: Gpu | None) -> Results:
    trial.ask("trim")
    memory = {"gpu_memory": gpu.used()} if gpu else {}
    return {**memory, "inference_seconds": trial.ask("inference_seconds")}


def _check_allocator(trial: Trial, gpu: Gpu | None) -> Results:
    """Check that the restored model can allocate memory, and that freed memory leaves the GPU."""
    works = trial.ask("allocates")
    before = gpu.used() if gpu else 0
    dropped = trial.ask("drop_half")
    return {"allocates_and_frees": works and (not gpu or before - gpu.used() >= 0.95 * dropped)}


def median_phases(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    first, *rest = runs
    return {name: statistics.median(run.get(name, 0) for run in (first, *rest)) for name in first}
