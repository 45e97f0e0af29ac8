"""What `doctor` checks. Each check returns what it found, or raises an error with the fix."""

import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib import metadata
from typing import Any, Literal

import msgspec

import ray_ckpt
from ray_ckpt import settings
from ray_ckpt.bench import ranks_trial
from ray_ckpt.cli.store_trial import StoreTrial
from ray_ckpt.criu import command as criu
from ray_ckpt.errors import CheckpointError, StoreError, Unsupported
from ray_ckpt.gateway.privileges import COST_OF_NO_SNAPSHOTS
from ray_ckpt.gpu import proof
from ray_ckpt.gpu.devices import Devices
from ray_ckpt.node import disk, private
from ray_ckpt.node.programs import find_program
from ray_ckpt.sandbox.client import Sandbox
from ray_ckpt.settings import Options
from ray_ckpt.sizes import show_size

_OLDEST_KERNEL = (5, 11)
_OLDEST_DRIVER = 570
_WEIGHTS_PER_RANK = 4 << 20
_PACKAGES = ("ray", "torch", "sglang", "vllm", "fsspec", "s3fs", "gcsfs")


class CheckResult(msgspec.Struct):
    check: str
    state: Literal["ok", "warning", "failed", "skipped"]
    detail: str


class Skipped(CheckpointError):
    """The check does not apply here."""


class Limited(CheckpointError):
    """Reported as a warning: snapshots work, with a limitation."""


def run_checks(changes: dict[str, Any], ranks: int | None, timeout: float) -> Iterator[CheckResult]:
    """Run each check in turn. `changes` are the options from the command line.

    With `ranks`, the last check is a trial of that many, in which each step has `timeout` seconds.
    """
    passed: set[str] = set()
    trial = StoreTrial(Options().updated(changes))
    basics = ["kernel", "CRIU", "privileges"]
    # Each check has a name, a function, and the checks that must have passed before it runs.
    checks: list[tuple[str, Callable[[], str], list[str]]] = [
        ("versions", _versions, []),
        ("kernel", _kernel, []),
        ("CRIU", _criu, []),
        ("privileges", _privileges, []),
        ("private network", _private_network, ["privileges"]),
        ("driver", _driver, []),
        ("GPU", _gpu, ["driver"]),
        ("cache", _cache, []),
        ("store", lambda: _store(trial), []),
        ("snapshot", lambda: trial.round_trip("Probe"), [*basics, "cache"]),
        ("GPU snapshot", lambda: trial.round_trip("GpuProbe"), ["snapshot", "GPU"]),
        ("across GPUs", lambda: _across_gpus(trial), ["GPU snapshot"]),
    ]
    if ranks:
        checks += [
            ("GPU count", lambda: _gpu_count(ranks), []),
            ("NCCL", lambda: ranks_trial.require_nccl(os.environ), ["GPU count"]),
            (
                "several ranks",
                lambda: _several_ranks(ranks, timeout),
                [*basics, "cache", "driver", "NCCL"],
            ),
        ]
    for name, check, needs in checks:
        try:
            if unmet := [need for need in needs if need not in passed]:
                raise Skipped(f"needs: {', '.join(unmet)}")
            yield CheckResult(name, "ok", check())
            passed.add(name)
        except Skipped as why:
            yield CheckResult(name, "skipped", str(why))
        except Limited as why:
            yield CheckResult(name, "warning", str(why))
        except Exception as error:
            yield CheckResult(name, "failed", str(error))
    if not passed.issuperset(basics):
        yield CheckResult("gateway", "warning", COST_OF_NO_SNAPSHOTS)


def _versions() -> str:
    found = [f"ray-ckpt {ray_ckpt.__version__}", f"Python {platform.python_version()}"]
    found.append(" ".join(platform.libc_ver()))
    with suppress(OSError):
        found.append(platform.freedesktop_os_release()["PRETTY_NAME"])
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)


def _kernel() -> str:
    found = f"{platform.system()} {platform.release()} on {platform.machine()}"
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.machine() != "x86_64" or version < _OLDEST_KERNEL:
        raise Unsupported(f"{found}.", fix="Use Linux 5.11 or later on x86-64.")
    for feature, path in (
        ("CONFIG_CHECKPOINT_RESTORE", "/proc/sys/kernel/ns_last_pid"),
        ("CONFIG_TIME_NS", "/proc/self/ns/time"),
    ):
        if not os.path.exists(path):
            raise Unsupported(
                f"{found} lacks {feature}.", fix="Use a kernel that is built with it."
            )
    return found


def _criu() -> str:
    path = criu.find()
    return f"{criu.checked_version(path)} at {path}"


def _privileges() -> str:
    with closing(Sandbox(isolated=True)) as sandbox:
        sandbox.wait_until_ready()
    return "root" if os.geteuid() == 0 else "through sudo"


def _private_network() -> str:
    with closing(Sandbox(isolated=True, private_network=True)) as sandbox:
        if problem := sandbox.network_problem():
            raise Limited(f'SGLang and network="private" cannot reach the outside: {problem}')
    return f"outbound connections go through {find_program('pasta')}"


def _driver() -> str:
    try:
        version = Devices(os.environ).version
    except Unsupported:
        raise Skipped("no NVIDIA driver; CPU replicas need none") from None
    if int(version.partition(".")[0]) < _OLDEST_DRIVER:
        raise Unsupported(f"{version} cannot checkpoint.", fix="Install 580 or later.")
    return version


def _gpu() -> str:
    host = Devices(os.environ)
    if not host.visible:
        raise Limited(
            "none is visible.", fix="Check CUDA_VISIBLE_DEVICES and the container's devices."
        )
    gpus = zip(host.visible, host.free(), strict=True)
    return "; ".join(f"{gpu.model}, {show_size(free)} free" for gpu, free in gpus)


def _cache() -> str:
    folder = settings.cache_dir()
    private.check_cache(folder)
    with private.translated(f"the cache {folder} (RAY_CKPT_CACHE_DIR)"):
        private.make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    return f"{folder}, {show_size(disk.free_space(folder))} free"


def _store(trial: StoreTrial) -> str:
    mode = trial.options.effective_mode
    location = trial.repository.location
    is_empty = trial.is_empty()
    found = f"{location} is new or empty" if is_empty else str(location)
    trial.require_sealing_key()
    if is_empty and mode in ("restore", "require"):
        raise StoreError(f'{found}, and the mode "{mode}" captures nothing.', fix="Check its name.")
    if problem := trial.write_problem():
        if is_empty:
            raise StoreError(f"{found}, and cannot be written: {problem}")
        raise Limited(f"snapshots can be read but not written: {problem}")
    return found


def _across_gpus(trial: StoreTrial) -> str:
    gpus = Devices(os.environ).visible
    same_model = [gpu.uuid for gpu in gpus if gpu.model == gpus[0].model]
    if len(same_model) < 2:
        raise Skipped("needs two visible GPUs of one model")
    return trial.round_trip("GpuProbe", *({"CUDA_VISIBLE_DEVICES": it} for it in same_model[:2]))


def _gpu_count(ranks: int) -> str:
    gpus = ranks_trial.require_gpus(os.environ, ranks)
    return f"{len(gpus.visible)} visible, linked by {gpus.facts()['GPU links']}"


def _several_ranks(ranks: int, timeout: float) -> str:
    size = ranks * _WEIGHTS_PER_RANK
    outcomes = []
    for indexes, env in proof.trials(os.environ, ranks).items():
        where = f"GPUs {','.join(map(str, indexes))}"
        try:
            results = ranks_trial.run(env, ranks, size, runs=1, timeout=timeout)
        except CheckpointError as error:
            raise error.restated(f"{where}: {error.problem}") from None
        outcomes.append(f"{where} restored in {results['seconds']['restore']:.2f} s")
    return (
        f"{'; '.join(outcomes)}; every sum was right with NCCL {results['host']['NCCL']}. "
        f"Launchers now capture servers with up to {ranks} ranks."
    )
