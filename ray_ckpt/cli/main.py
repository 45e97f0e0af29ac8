"""The ray-ckpt command. Each module that is registered here adds its own subcommands."""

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
    keygen,
    launch,
    prefetch,
    setup,
    simulate,
    snapshots,
    status,
    suspend,
)
from ray_ckpt.errors import CheckpointError, ConfigError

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
    pass


setup.register(app)
doctor.register(app)
keygen.register(app)
launch.register(app)
gateway.register(app)
apps.register(app)
status.register(app)
snapshots.register(app)
cleanup.register(app)
prefetch.register(app)
cache.register(app)
suspend.register(app)
bench.register(app)
simulate.register(app)


def main() -> None:
    try:
        app()
    except CheckpointError as error:
        print(f"ray-ckpt: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
