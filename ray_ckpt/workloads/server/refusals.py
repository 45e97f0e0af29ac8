"""Declines the flags and environment variables that a snapshot cannot support."""

from collections.abc import Collection, Mapping

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags

# The reasons that several servers have in common. Each follows the name of a flag or variable.
SEVERAL_NODES = "spreads the server over several nodes"
OTHER_HTTP_SERVER = "replaces the single HTTP server that takes over the port"
OWN_PORT = "opens a port or socket of its own"
CONNECTIONS = "keeps connections to other servers"
OWN_GPU_MEMORY = "manages GPU memory in its own way"
HOST_KV_CACHE = "keeps a KV cache in host memory, which would be stored"
SECRET = "contains a secret that would enter the snapshot"
SHARED_GPU_MEMORY = "shares GPU memory between processes, which the driver cannot checkpoint"
NO_REVISION = "names models whose revision cannot be resolved"


def fields_in(fields_by_reason: Mapping[str, str]) -> dict[str, str]:
    """Turn a table of reasons, each with its fields between spaces, into each field's reason."""
    return {field: why for why, fields in fields_by_reason.items() for field in fields.split()}


def check_fields(
    flags: Flags, reasons: Mapping[str, str], allowed: Mapping[str, Collection[str]]
) -> None:
    """Decline a flag whose field is in `reasons`, unless its value is one of those in `allowed`."""
    for field, why in reasons.items():
        for flag in flags.given(field):
            if flag.member or not flag.values:
                raise Declined(f"{flag.name} {why}.")
        if flags.text(field) not in (None, *allowed.get(field, ())):
            raise Declined(f"{flags.given(field)[-1].name} {why}.")


def check_variables(env: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    for name, why in reasons.items():
        if env.get(name, "").lower() not in ("", "0", "false", "no", "n"):
            raise Declined(f"{name} {why}.")


def several_gpus(flags: Flags, field: str) -> Declined:
    return Declined(
        f"{flags.given(field)[-1].name} {flags.text(field)} uses several GPUs, where snapshots "
        "are untested.",
        fix="Add --snapshot-multi-gpu to try them.",
    )
