"""Finds the processes that a fault is aimed at, among the descendants of one that we started."""

import os
import signal
from contextlib import suppress
from pathlib import Path


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def is_engine(pid):
    words = read(pid, "cmdline").split("\0")
    return words[0].endswith("/server") or "ray_ckpt.workloads.python.inside.main" in str(words)


def is_loader(pid):
    return "ray_ckpt.gpu.loader" in read(pid, "cmdline")


def is_criu(pid):
    words = read(pid, "cmdline").split("\0")
    is_shell = words[0].endswith("sh")  # the script that starts it
    named = "criu" in map(os.path.basename, words)
    return named and not is_shell and bool({"dump", "restore"} & set(words))


def below(pid):
    """Much quicker than a walk over all processes, which CRIU could outrun."""
    found = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, read(pid, f"task/{task}/children").split()):
                found += [child, *below(child)]
    return found


def kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pids)
