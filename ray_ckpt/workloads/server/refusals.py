"""Declines the flags and variables that a snapshot cannot honour."""

from collections.abc import Mapping

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import Flags

SHARES = "shares GPU memory between processes, which the driver cannot checkpoint"


def check_fields(flags: Flags, fields_by_reason: Mapping[str, str]) -> None:
    """A field matters only when it is not at its default."""
    for why, fields in fields_by_reason.items():
        for field in fields.split():
            if field in flags.values:
                raise Declined(f"{flags.spelling(field) or field} {why}.")


def check_variables(env: Mapping[str, str], reasons: Mapping[str, str]) -> None:
    for name, why in reasons.items():
        if env.get(name, "").lower() not in ("", "0", "false", "no", "n"):
            raise Declined(f"{name} {why}.")


def several_gpus(flags: Flags, field: str) -> Declined:
    return Declined(
        f"{flags.spelling(field)} {flags.values[field]} uses several GPUs, where snapshots are "
        "untested. Add --snapshot-multi-gpu to try them."
    )
