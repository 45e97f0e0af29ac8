"""A command's part of the lookup key. It holds digests only: any of it may be a secret."""

import fnmatch
import hashlib
import os
import re

from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.command import requests
from ray_ckpt.workloads.command.spec import Spec

# A shell, Node or Go reads its environment unseen, so every other variable counts. Credentials
# and folders do too, since no hook gives such a program their new values.
_NOT_COUNTED = re.compile(
    # The terminal, and the session or the service manager around it.
    r"_|PWD|OLDPWD|SHLVL|SHELL|TERM|TERMINFO|COLORTERM|TERM_(PROGRAM(_VERSION)?|SESSION_ID)"
    r"|COLUMNS|LINES|LS_COLORS|PS[124]|DISPLAY|WAYLAND_DISPLAY|WINDOWID|XAUTHORITY|GPG_TTY|STY"
    r"|WINDOW|TMUX(_PANE)?|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)|VSCODE_\w+|MOTD_SHOWN"
    r"|XDG_(SESSION_\w+|SEAT|VTNR)|DBUS_SESSION_BUS_ADDRESS|SUDO_COMMAND|INVOCATION_ID"
    r"|JOURNAL_STREAM|SYSTEMD_EXEC_PID|PYTEST_CURRENT_TEST"
    # The pod, and its GPUs.
    r"|HOSTNAME|POD_(IP|NAME|UID)|NODE_(IP|NAME)|HOST_IP|(CUDA|NVIDIA)_VISIBLE_DEVICES|RAY_CKPT_\w+"
)
_OF_RAY_WORKER = re.compile(r"RAY_\w+|SPT_NOENV")


def describe(
    spec: Spec, launch: Launch, warmup: list[requests.Request], ignore: tuple[str, ...]
) -> dict[str, str]:
    program, *arguments = map(launch.inside, spec.argv)
    parts = {"program": _digest(program), "working folder": _digest(launch.inside(launch.cwd))}
    parts["program's target"] = _digest(launch.inside(os.path.realpath(spec.argv[0])))
    parts |= {f"argument {at}": _digest(word) for at, word in enumerate(arguments, 1)}
    parts |= {"port": str(spec.port), "ready path": _digest(spec.ready or "")}
    parts["warm-up file"] = _digest(requests.describe(warmup))
    for name in counted_variables(launch.env, ignore):
        value = ":".join(map(launch.inside, launch.env[name].split(":")))
        parts[f"the environment variable {ascii(name)[1:-1]}"] = _digest(f"{name}={value}")
    return parts


def counted_variables(env: dict[str, str], ignore: tuple[str, ...]) -> list[str]:
    links, under_ray = _service_links(env), "RAY_RAYLET_PID" in env
    return [
        name
        for name in sorted(env)
        if not _NOT_COUNTED.fullmatch(name)
        and name not in links
        and not (under_ray and _OF_RAY_WORKER.fullmatch(name))
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore)
    ]


def _service_links(env: dict[str, str]) -> set[str]:
    """What Kubernetes adds for each Service in the namespace. A user's own DB_PORT is not one."""
    found = set()
    for name in env:
        link = re.fullmatch(r"(\w+?)_(SERVICE_(HOST|PORT(_\w+)?)|PORT(_\d+_[A-Z]+(_\w+)?)?)", name)
        if link and re.match("(tcp|udp|sctp)://", env.get(f"{link[1]}_PORT", "")):
            found.add(name)
    return found


def _digest(value: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:32]
