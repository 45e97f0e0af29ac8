"""ray-ckpt status: how each replica of a Serve cluster started, or a gateway's models' states."""

from collections import Counter
from typing import Annotated

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.errors import ConfigError

_HEADER = ("DEPLOYMENT", "REPLICA", "NODE", "STATE", "ORIGIN", "TIER", "START", "SAVED", "REASON")


def status(
    url: Annotated[str | None, typer.Argument(help="A gateway: show its models instead.")] = None,
    address: Annotated[
        str | None, typer.Option(help="The Ray cluster's address. Default: this node's.")
    ] = None,
    as_json: common.AsJson = False,
) -> None:
    """Show each Serve replica's origin, tier and start time, and why a cold one was cold."""
    if url and address:
        raise ConfigError("Give either a gateway's URL or --address.")
    if url:
        from ray_ckpt.cli import gateway_status

        return gateway_status.show(url, as_json)
    with common.importing_extra("ray", "status needs Ray Serve"):
        from ray_ckpt.serve.commands.status import replicas
    found = replicas(address)
    if as_json:
        return common.print_json(found)
    if not found:
        return print("Serve runs no replica on this cluster.")
    rows = [
        (
            *(f"{it.application}/{it.deployment}", it.replica, (it.node or "-")[:8], it.state),
            *(it.origin or "-", it.tier or "-", _seconds(it.start_seconds)),
            *(_seconds(it.saved_seconds), " ".join((it.reason or "").split())),
        )
        for it in found
    ]
    common.print_table(_HEADER, rows)
    origins = Counter(it.origin for it in found)
    print(
        f"{origins['restored']} restored, {origins['captured']} captured, {origins['cold']} cold. "
        f"Restores saved {_seconds(sum(it.saved_seconds or 0 for it in found))}."
    )


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} s"
