"""Facts about a launch's machine and process that initialisation may have asked for."""

import os
import resource
from collections.abc import Collection

import xxhash

from ray_ckpt.inputs.recorded import Excluded
from ray_ckpt.node import cpu, limits, process_settings
from ray_ckpt.snapshot.launch import Launch

_HOST_NAME, _INSTRUCTIONS = "host name", "instruction sets"


def record(
    asked: Collection[str], own: Collection[str], launch: Launch
) -> tuple[dict[str, str], list[Excluded]]:
    """`asked` has what native code asked for, and `own` what the user's code did."""
    # With OMP_NUM_THREADS, as Ray sets it, libraries ask but size their pools by that.
    names = {
        "time zone",
        _INSTRUCTIONS,
        *own,
        *(() if launch.env.get("OMP_NUM_THREADS") else asked),
    }
    excluded = Excluded(
        "fact", _HOST_NAME.encode(), "says where the replica runs", digest(_HOST_NAME)
    )
    recorded = {name: _read(name) for name in sorted(names - {_HOST_NAME})}
    return recorded, [excluded] if _HOST_NAME in names else []


def changed(recorded: dict[str, str]) -> str | None:
    for name, then in recorded.items():
        if (now := _read(name)) == then:
            continue
        if name == _INSTRUCTIONS:
            if lacking := sorted({*then.split()} - {*now.split()}):
                return f"this CPU lacks {', '.join(lacking)}, which the capturing one had"
            continue
        if name in ("time zone", "resource limits"):
            return f"the {name} changed"
        name = f"number of {name}" if name in ("cores", "processors") else name
        return f"the {name} is {now} here and was {then} when initialisation asked"
    return None


def digest(name: str) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(_read(name)))


def _read(name: str) -> str:
    if name == "cores":
        allowed, quota = len(os.sched_getaffinity(0)), limits.cores()
        return str(allowed) if allowed == quota else f"{allowed} with a quota of {quota}"
    if name == _INSTRUCTIONS:
        return cpu.instruction_sets()
    if name == "processors":
        return str(os.cpu_count())
    if name == _HOST_NAME:
        return os.uname().nodename
    if name == "time zone":
        try:
            with open("/etc/localtime", "rb") as file:
                return xxhash.xxh3_64_hexdigest(file.read())
        except OSError:
            return ""
    settings = process_settings.read()
    if name == "umask":
        return f"{settings['umask']:03o}"
    if name == "priority":
        return str(settings["priority"])
    # The kernel derives these two from the machine's RAM.
    by_ram = (resource.RLIMIT_NPROC, resource.RLIMIT_SIGPENDING)
    return str([limit for kind, limit in enumerate(settings["limits"]) if kind not in by_ram])
