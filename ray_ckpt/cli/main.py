"""The ray-ckpt command. Each module that it names adds its own subcommands."""

import sys

import typer

from ray_ckpt.cli import apps, bench, cleanup, doctor, prefetch, simulate, snapshots, suspend
from ray_ckpt.errors import CheckpointError, ConfigError

app = typer.Typer(
    help="Snapshot warm inference replicas and restore them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _group() -> None:
    """Keeps subcommands as subcommands, however few there are."""


doctor.register(app)
apps.register(app)
snapshots.register(app)
cleanup.register(app)
prefetch.register(app)
suspend.register(app)
bench.register(app)
simulate.register(app)


def main() -> None:
    try:
        app()
    except CheckpointError as error:
        print(f"ray-ckpt: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
