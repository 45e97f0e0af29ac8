"""Inputs that describe the machine or the process, such as the host name or the number of cores."""

import os
import resource
from collections.abc import Collection, Iterator
from functools import partial

import xxhash

from ray_ckpt.inputs.change import Change, advise_rereading
from ray_ckpt.node import cpu, limits, process_settings
from ray_ckpt.snapshot.launch import Launch

HOST_NAME = "host name"
OF_REPLICA = "replica's "  # the prefix of a fact that is a field of Launch.replica
_INSTRUCTIONS = "instruction sets"
# Every replica of a deployment has the same value of these.
_OF_DEPLOYMENT = tuple(OF_REPLICA + field for field in ("app_name", "deployment", "code_version"))


def record(asked: Collection[str], own: Collection[str], launch: Launch) -> dict[str, str]:
    """Return the value of each fact that counts as an input.

    `asked` names the facts that native code asked for, and `own` those that the user's code did.
    """
    names = {"time zone", _INSTRUCTIONS, *own}
    # Libraries ask for the number of cores to size their thread pools. If OMP_NUM_THREADS is set,
    # as it is under Ray, they use that instead of the answer.
    if not launch.env.get("OMP_NUM_THREADS"):
        names.update(asked)
    names -= {OF_REPLICA + field for field in launch.ignore}
    if "hostname" in launch.ignore:
        names.discard(HOST_NAME)
    return {name: _read(name, launch) for name in sorted(names)}


def is_renewable(name: str) -> bool:
    """Whether this fact stops being an input if after_restore() asks for it again."""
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
                name_in_ignore = name.removeprefix(OF_REPLICA).replace(" ", "")
                fix = partial(advise_rereading, name=repr(name_in_ignore))
                yield Change(text, fix, per_replica=name not in _OF_DEPLOYMENT)
            else:
                yield Change(text)


def _read(name: str, launch: Launch) -> str:
    if name.startswith(OF_REPLICA):
        return launch.replica.get(name.removeprefix(OF_REPLICA), "")
    if name == "cores":
        allowed = len(os.sched_getaffinity(0))
        quota = limits.cores()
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
    # What remains is "resource limits". The kernel derives two of them from the machine's RAM, so
    # those differ between nodes and are left out.
    by_ram = (resource.RLIMIT_NPROC, resource.RLIMIT_SIGPENDING)
    return str([limit for kind, limit in enumerate(settings["limits"]) if kind not in by_ram])
