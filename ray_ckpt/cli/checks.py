"""What `doctor` checks. Each check returns what it found, or raises with the fix."""

import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

import msgspec

from ray_ckpt import Engine, settings
from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.gpu.host import Host
from ray_ckpt.process import criu
from ray_ckpt.process.sandbox import Sandbox
from ray_ckpt.store import layout, private, room
from ray_ckpt.store.repository import Repository

_OLDEST_KERNEL, _OLDEST_DRIVER = (5, 11), 570
_NO_SUCH_KEY = "0" * 32


class Finding(msgspec.Struct):
    check: str
    state: Literal["ok", "warning", "failed", "skipped"]
    detail: str


class Skipped(CheckpointError):
    """The check does not apply here."""


class Limited(CheckpointError):
    """Snapshots work, with a limit."""


def run_checks(repository: Repository) -> Iterator[Finding]:
    passed: set[str] = set()
    basics = ["kernel", "CRIU", "privileges"]
    checks: list[tuple[str, Callable[[], str], list[str]]] = [
        ("kernel", _kernel, []),
        ("CRIU", _criu, []),
        ("privileges", _privileges, []),
        ("private network", _private_network, ["privileges"]),
        ("driver", _driver, []),
        ("GPU", _gpu, ["driver"]),
        ("cache", _cache, []),
        ("store", lambda: _store(repository), []),
        ("snapshot", lambda: _round_trip("Probe"), basics),
        ("GPU snapshot", lambda: _round_trip("GpuProbe"), ["snapshot", "GPU"]),
        ("across GPUs", _across_gpus, ["GPU snapshot"]),
    ]
    for name, check, needs in checks:
        try:
            if unmet := [need for need in needs if need not in passed]:
                raise Skipped(f"needs: {', '.join(unmet)}")
            yield Finding(name, "ok", check())
            passed.add(name)
        except Skipped as why:
            yield Finding(name, "skipped", str(why))
        except Limited as why:
            yield Finding(name, "warning", str(why))
        except Exception as error:
            yield Finding(name, "failed", str(error))


def _kernel() -> str:
    found = f"{platform.system()} {platform.release()} on {platform.machine()}"
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.machine() != "x86_64" or version < _OLDEST_KERNEL:
        raise Unsupported(f"{found}. Use Linux 5.11 or later on x86-64.")
    for feature, path in (
        ("CONFIG_CHECKPOINT_RESTORE", "/proc/sys/kernel/ns_last_pid"),
        ("CONFIG_TIME_NS", "/proc/self/ns/time"),
    ):
        if not os.path.exists(path):
            raise Unsupported(f"{found} lacks {feature}. Use a kernel that is built with it.")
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
    return "has a way out through pasta"


def _driver() -> str:
    try:
        version = Host(os.environ).version
    except Unsupported:
        raise Skipped("no NVIDIA driver; CPU replicas need none") from None
    if int(version.partition(".")[0]) < _OLDEST_DRIVER:
        raise Unsupported(f"{version} cannot checkpoint. Install 580 or later.")
    return version


def _gpu() -> str:
    host = Host(os.environ)
    if not host.visible:
        raise Limited("none is visible. Check CUDA_VISIBLE_DEVICES and the container's devices.")
    gpus = zip(host.visible, host.free(), strict=True)
    return "; ".join(f"{gpu.model}, {room.show_size(free)} free" for gpu, free in gpus)


def _cache() -> str:
    folder = settings.cache_dir()
    private.check_cache(folder)
    with private.translated(f"the cache {folder} (RAY_CKPT_CACHE_DIR)"):
        private.make_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    return f"{folder}, {room.show_size(room.free_space(folder))} free"


def _store(repository: Repository) -> str:
    for snapshot in repository.candidates(_NO_SUCH_KEY):
        snapshot.close()
    try:
        files, trial = repository.catalog.files, f"{layout.LOGS}/doctor-{os.urandom(6).hex()}"
        files.put(trial, b"")
        files.delete(trial)
    except CheckpointError as error:
        raise Limited(f"snapshots can be read but not written: {error}") from None
    if repository.exposed:
        raise Limited(f"{repository.location} is not sealed. Set RAY_CKPT_KEY to seal it.")
    return str(repository.location)


def _across_gpus() -> str:
    gpus = Host(os.environ).visible
    twins = [gpu.uuid for gpu in gpus if gpu.model == gpus[0].model]
    if len(twins) < 2:
        raise Skipped("needs two visible GPUs of one model")
    return _round_trip("GpuProbe", *({"CUDA_VISIBLE_DEVICES": uuid} for uuid in twins[:2]))


def _round_trip(
    probe: str, capture_env: dict[str, str] | None = None, restore_env: dict[str, str] | None = None
) -> str:
    """A real capture and restore, since `criu check` passes on versions that do not work."""
    target = f"ray_ckpt.cli.probe:{probe}"
    parent = settings.cache_dir() if os.access(settings.cache_dir(), os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="doctor-", dir=parent) as folder,
        _environment({"RAY_CKPT_CACHE_DIR": f"{folder}/cache"}),
    ):
        store = f"{folder}/store"
        with _environment(capture_env), Engine.start(target, store=store, mode="auto") as first:
            if first.info.origin != "captured":
                raise CheckpointError(first.info.reason)
            token = first.call("canary")
        with _environment(restore_env), Engine.start(target, store=store, mode="require") as second:
            if second.call("canary") != token:
                raise CheckpointError("the restored process lost its state. Please report this.")
            return f"captured, and restored in {second.info.timings['total']:.2f} s"


@contextmanager
def _environment(changes: dict[str, str] | None) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes or {}}
    os.environ.update(changes or {})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
