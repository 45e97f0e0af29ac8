"""ray-ckpt serve."""

from typing import Annotated

import typer

from ray_ckpt.errors import ConfigError


def serve(
    file: Annotated[str, typer.Argument(help="A models file, in YAML.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option(
            "--allow-unauthenticated",
            help="Serve inference to everyone on a public address, without RAY_CKPT_API_KEY.",
        ),
    ] = False,
) -> None:
    """Serve more models than fit at once behind one OpenAI endpoint. SIGHUP reloads the file."""
    try:
        from ray_ckpt.gateway import server
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}. Run: pip install 'ray-ckpt[gateway]'") from None
    server.main(file, host, port, allow_unauthenticated)


def register(app: typer.Typer) -> None:
    app.command()(serve)
