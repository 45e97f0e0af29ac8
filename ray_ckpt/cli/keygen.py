"""ray-ckpt keygen."""

import os

import typer


def keygen() -> None:
    """Print a new random key for RAY_CKPT_KEY. Give every replica and build job the same one."""
    print(os.urandom(32).hex())


def register(app: typer.Typer) -> None:
    app.command()(keygen)
