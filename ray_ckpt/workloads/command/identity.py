"""A command's part of the lookup key. It has only digests, since any value may be a secret."""

import fnmatch
import hashlib
import os
import re

from ray_ckpt.inputs import exemptions
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.server import warmup
from ray_ckpt.workloads.server.spec import ServerSpec

# A restored command cannot be given the new value of a variable. So the lookup key contains every
# variable, except for those that describe the terminal, those that say which pod or GPU the replica
# has, and ray-ckpt's own.
_NOT_COUNTED = (exemptions.TERMINAL, exemptions.REPLICA, exemptions.OURS)


def describe(spec: ServerSpec, launch: Launch, requests: list[warmup.Request]) -> dict[str, str]:
    # `launch.inside` gives paths as the sandbox shows them, where a folder that differs between
    # launches, such as a Ray runtime environment, has a fixed path.
    program, *arguments = map(launch.inside, spec.words)
    parts = {"program": _digest(program), "working folder": _digest(launch.inside(launch.cwd))}
    # The program may be a symbolic link, which can be pointed at another file.
    parts["program's target"] = _digest(launch.inside(os.path.realpath(spec.words[0])))
    parts |= {f"argument {at}": _digest(word) for at, word in enumerate(arguments, 1)}
    parts |= {"port": str(spec.port), "ready path": _digest(spec.ready or "")}
    parts["warm-up file"] = _digest(warmup.describe(requests))
    for name in counted_variables(launch.env, spec.options.ignore):
        value = ":".join(map(launch.inside, launch.env[name].split(":")))
        parts[f"the environment variable {ascii(name)[1:-1]}"] = _digest(f"{name}={value}")
    return parts


def counted_variables(env: dict[str, str], ignore: tuple[str, ...]) -> list[str]:
    links = _service_links(env)
    not_counted = (*_NOT_COUNTED, exemptions.OF_RAY) if "RAY_RAYLET_PID" in env else _NOT_COUNTED
    return [
        name
        for name in sorted(env)
        if exemptions.reason_for("variable", name) not in not_counted
        and name not in links
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore)
    ]


def _service_links(env: dict[str, str]) -> set[str]:
    """Return the variables that Kubernetes adds for each Service, but not a user's own DB_PORT."""
    found = set()
    for name in env:
        link = re.fullmatch(r"(\w+?)_(SERVICE_(HOST|PORT(_\w+)?)|PORT(_\d+_[A-Z]+(_\w+)?)?)", name)
        if link and re.match("(tcp|udp|sctp)://", env.get(f"{link[1]}_PORT", "")):
            found.add(name)
    return found


def _digest(value: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:32]
