"""Facts about a launch's machine and process that initialisation may have asked for."""

import os
import resource
from collections.abc import Collection, Iterator

import xxhash

from ray_ckpt.inputs.change import Change
from ray_ckpt.node import cpu, limits, process_settings
from ray_ckpt.snapshot.launch import Launch

HOST_NAME = "host name"
OF_REPLICA = "replica's "  # and a field of Launch.replica
_INSTRUCTIONS = "instruction sets"
_ADVICE = (
    "If it is meant to differ, read it again in after_restore(), or name '{}' in ignore= or "
    "--snapshot-ignore"
)
# Every replica of a deployment has the same value of these.
_OF_DEPLOYMENT = tuple(OF_REPLICA + field for field in ("app_name", "deployment", "code_version"))


def record(asked: Collection[str], own: Collection[str], launch: Launch) -> dict[str, str]:
    """`asked` has what native code asked for, and `own` what the user's code did."""
    names = {"time zone", _INSTRUCTIONS, *own}
    # With OMP_NUM_THREADS, as Ray sets it, libraries ask but size their pools by that.
    if not launch.env.get("OMP_NUM_THREADS"):
        names.update(asked)
    names -= {OF_REPLICA + field for field in launch.ignore}
    if "hostname" in launch.ignore:
        names.discard(HOST_NAME)
    return {name: _read(name, launch) for name in sorted(names)}


def is_renewable(name: str) -> bool:
    """Whether `after_restore` may ask for it again in place of initialisation."""
    return name == HOST_NAME or name.startswith(OF_REPLICA)


def changes(recorded: dict[str, str], launch: Launch) -> Iterator[Change]:
    for name, then in recorded.items():
        if (now := _read(name, launch)) == then:
            continue
        if name == _INSTRUCTIONS:
            if lacking := sorted({*then.split()} - {*now.split()}):
                yield Change(f"this CPU lacks {', '.join(lacking)}, which the capturing one had")
        elif name in ("time zone", "resource limits"):
            yield Change(f"the {name} changed")
        else:
            shown = f"number of {name}" if name in ("cores", "processors") else name
            text = f"the {shown} is {now} here and was {then} when initialisation asked"
            if is_renewable(name):
                text += ". " + _ADVICE.format(name.removeprefix(OF_REPLICA).replace(" ", ""))
            yield Change(text, per_replica=is_renewable(name) and name not in _OF_DEPLOYMENT)


def _read(name: str, launch: Launch) -> str:
    if name.startswith(OF_REPLICA):
        return launch.replica.get(name.removeprefix(OF_REPLICA), "")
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
