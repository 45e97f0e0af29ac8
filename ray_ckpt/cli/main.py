"""The ray-ckpt command: lists its subcommands, and turns our errors into an exit status."""

import os
import sys
from typing import Annotated

import typer

import ray_ckpt
from ray_ckpt.cli import (
    apps,
    bench,
    cache,
    cleanup,
    doctor,
    gateway,
    gateway_admin,
    launch,
    prefetch,
    setup,
    simulate,
    snapshots,
    status,
    suspend,
)
from ray_ckpt.errors import CheckpointError, ConfigError

# For a subcommand that runs a program. The flags after the program's name are the program's own.
_RUNS_A_PROGRAM = {"allow_interspersed_args": False}

app = typer.Typer(
    help="Snapshot warm inference replicas and restore them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ray-ckpt {ray_ckpt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Takes the options that come before a subcommand."""


def keygen() -> None:
    """Print a new sealing key for RAY_CKPT_KEY. Give every replica and build job the same one."""
    print(os.urandom(32).hex())


# `ray-ckpt --help` lists the subcommands in this order.
app.command()(setup.setup)
app.command()(doctor.doctor)
app.command()(setup.mark_image)
app.command()(keygen)
app.command(context_settings=_RUNS_A_PROGRAM)(launch.launch)
app.command()(gateway.serve)
app.command()(gateway_admin.load)
app.command()(gateway_admin.unload)
app.command()(gateway_admin.restart)
app.command()(gateway_admin.logs)
app.command()(gateway.api_key)
app.command()(apps.build)
app.command()(apps.explain)
app.command()(status.status)
app.command()(snapshots.ls)
app.command()(snapshots.inspect)
app.command()(snapshots.verify)
app.command()(cleanup.rm)
app.command()(cleanup.gc)
app.command()(cleanup.pin)
app.command()(cleanup.unpin)
app.command()(prefetch.prefetch)
app.command()(suspend.suspend)
app.command()(suspend.resume)
app.command(context_settings=_RUNS_A_PROGRAM)(suspend.run)
app.command()(bench.bench)
app.command()(simulate.simulate)
app.add_typer(cache.cache, name="cache")


def main() -> None:
    try:
        app()
    except CheckpointError as error:
        print(f"ray-ckpt: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
