"""ray-ckpt serve: runs the gateway for a models file."""

from typing import Annotated

import typer

from ray_ckpt.cli.store_options import importing_extra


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
    with importing_extra("gateway", "This command needs the gateway's packages"):
        from ray_ckpt.gateway import server
    server.main(file, host, port, allow_unauthenticated)
