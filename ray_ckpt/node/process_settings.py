"""What a process inherits from its launch: umask, resource limits, priority and variables."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict

from ray_ckpt.node import libc
from ray_ckpt.node.owners import real_ids_of

Limits = list[list[int]]  # soft and hard, by RLIMIT_* number


class ProcessSettings(TypedDict):
    umask: int
    limits: Limits
    priority: int
    oom_score: int


def read() -> ProcessSettings:
    # umask() can only read the mask by changing it, which other threads would see, so use /proc.
    with open("/proc/self/status", errors="replace") as status:
        umask = next(int(line.split()[1], 8) for line in status if line.startswith("Umask"))
    with open("/proc/self/oom_score_adj") as score:
        return {
            "umask": umask,
            "limits": limits_of("self"),
            "priority": os.getpriority(os.PRIO_PROCESS, 0),
            "oom_score": int(score.read()),
        }


def limits_of(pid: int | str) -> Limits:
    """Reads /proc, because prlimit needs a capability even to read another user's limits."""
    with open(f"/proc/{pid}/limits") as table:
        rows = [line[26:].split()[:2] for line in table][1:]
    return [[-1 if word == "unlimited" else int(word) for word in row] for row in rows]


def change(pid: int, captured: Limits, old: ProcessSettings, new: ProcessSettings) -> None:
    """Give a restored process the settings of this launch (`new`), except the umask.

    `old` has the settings that the process inherited when it was first launched. A setting that
    differed from `old` at the capture was changed by the process itself, so it is kept. `captured`
    has the process's limits at the capture. They cannot be read from the restored process, because
    CRIU skips a limit that it may not raise. A change that the kernel refuses is skipped.
    """
    for kind, (then, now) in enumerate(zip(old["limits"], new["limits"], strict=True)):
        if then != now:
            with suppress(OSError), real_ids_of(pid):
                soft, hard = captured[kind]
                hard = now[1] if hard == then[1] else min(hard, now[1], key=_unsigned)
                soft = now[0] if soft == then[0] else soft
                libc.set_limit(pid, kind, min(soft, hard, key=_unsigned), hard)
    if old["priority"] != new["priority"]:
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with suppress(OSError):
                if os.getpriority(os.PRIO_PROCESS, thread) == old["priority"]:
                    os.setpriority(os.PRIO_PROCESS, thread, new["priority"])
    if old["oom_score"] != new["oom_score"]:
        with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "r+") as score:
            if int(score.read()) == old["oom_score"]:
                score.seek(0)
                score.write(str(new["oom_score"]))


def _unsigned(limit: int) -> int:
    return limit % (1 << 64)  # "unlimited" is -1


def set_variables(values: Mapping[str, str | None]) -> None:
    """Change this process's environment. A variable whose value is None is removed."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
