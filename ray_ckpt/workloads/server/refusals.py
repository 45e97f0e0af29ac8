"""Declines the flags and environment variables that a snapshot cannot support."""

from collections.abc import Collection, Iterable, Mapping

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flag, Flags

# The reasons that several servers have in common. Each follows the name of a flag or variable.
SEVERAL_NODES = "spreads the server over several nodes"
OTHER_HTTP_SERVER = "replaces the single HTTP server that takes over the port"
OWN_PORT = "opens a port or socket of its own"
CONNECTIONS = "keeps connections to other servers"
OWN_GPU_MEMORY = "manages GPU memory in its own way"
HOST_KV_CACHE = "keeps a KV cache in host memory, which would be stored"
SECRET = "contains a secret that would enter the snapshot"
SHARED_GPU_MEMORY = "shares GPU memory between processes, which the driver cannot checkpoint"
MOVES_EXPERTS = "moves experts between GPUs while it serves, which could spoil a sleep or its check"
NO_REVISION = "names models whose revision cannot be resolved"


def fields_in(fields_by_reason: Mapping[str, str]) -> dict[str, str]:
    """Turn a table of reasons, each with its fields between spaces, into each field's reason."""
    return {field: why for why, fields in fields_by_reason.items() for field in fields.split()}


def check_fields(
    flags: Flags,
    reasons: Mapping[str, str],
    allowed: Mapping[str, Collection[str]],
    fixes: Mapping[str, str] | None = None,
) -> None:
    """Decline a flag whose field is in `reasons`, unless its value is one of those in `allowed`.

    `fixes` has advice for some of the fields.
    """
    if flag := first_turned_on(flags, reasons, allowed):
        assert flag.field is not None
        raise Declined(f"{flag.name} {reasons[flag.field]}.", fix=(fixes or {}).get(flag.field, ""))


def first_turned_on(
    flags: Flags, fields: Iterable[str], allowed: Mapping[str, Collection[str]]
) -> Flag | None:
    """The first flag that sets one of these fields to a value which is not in `allowed`."""
    for field in fields:
        for flag in flags.given(field):
            if flag.member or not flag.values:
                return flag
        if flags.text(field) not in (None, *allowed.get(field, ())):
            return flags.given(field)[-1]
    return None


def check_variables(env: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    for name, why in reasons.items():
        if is_on(env, name):
            raise Declined(f"{name} {why}.")


def is_on(env: Mapping[str, str], name: str) -> bool:
    return env.get(name, "").lower() not in ("", "0", "false", "no", "n")
