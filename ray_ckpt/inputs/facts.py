"""Facts about a launch's machine and process that initialisation may have asked for."""

import os
import resource
from collections.abc import Collection, Iterator

import xxhash

from ray_ckpt.inputs.change import Change
from ray_ckpt.node import cpu, limits, process_settings
from ray_ckpt.snapshot.launch import Launch

HOST_NAME = "host name"
_INSTRUCTIONS = "instruction sets"


def record(
    asked: Collection[str], own: Collection[str], kept_host_name: bool, launch: Launch
) -> dict[str, str]:
    """`asked` has what native code asked for, and `own` what the user's code did."""
    names = {"time zone", _INSTRUCTIONS, *own} - {HOST_NAME}
    # With OMP_NUM_THREADS, as Ray sets it, libraries ask but size their pools by that.
    if not launch.env.get("OMP_NUM_THREADS"):
        names.update(asked)
    # Programs often ask for the host's name only to log it, or as one field of uname.
    if kept_host_name and HOST_NAME in own:
        names.add(HOST_NAME)
    return {name: _read(name) for name in sorted(names)}


def changes(recorded: dict[str, str]) -> Iterator[Change]:
    for name, then in recorded.items():
        if (now := _read(name)) == then:
            continue
        if name == _INSTRUCTIONS:
            if lacking := sorted({*then.split()} - {*now.split()}):
                yield Change(f"this CPU lacks {', '.join(lacking)}, which the capturing one had")
        elif name == HOST_NAME:
            advice = "Ask for it when it is needed, or again in after_restore()"
            yield Change(
                f"initialisation kept the host name {then}, and this is {now}. {advice}", True
            )
        elif name in ("time zone", "resource limits"):
            yield Change(f"the {name} changed")
        else:
            name = f"number of {name}" if name in ("cores", "processors") else name
            yield Change(f"the {name} is {now} here and was {then} when initialisation asked")


def _read(name: str) -> str:
    if name == "cores":
        allowed, quota = len(os.sched_getaffinity(0)), limits.cores()
        return str(allowed) if allowed == quota else f"{allowed} with a quota of {quota}"
    if name == _INSTRUCTIONS:
        return cpu.instruction_sets()
    if name == "processors":
        return str(os.cpu_count())
    if name == HOST_NAME:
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
