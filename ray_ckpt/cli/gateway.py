"""ray-ckpt serve, which runs the gateway for a models file, and ray-ckpt api-key."""

import secrets
import sys
import textwrap
from typing import Annotated

import typer

from ray_ckpt.cli.store_options import importing_extra
from ray_ckpt.errors import ConfigError


def serve(
    file: Annotated[str, typer.Argument(help="A models file, in YAML.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option(
            "--allow-unauthenticated",
            help="Serve inference to everyone on a public address, without an API key.",
        ),
    ] = False,
    tls_cert: Annotated[
        str | None, typer.Option(help="Serve HTTPS with this certificate chain, a PEM file.")
    ] = None,
    tls_key: Annotated[
        str | None, typer.Option(help="Its private key, unless the certificate's file has it.")
    ] = None,
) -> None:
    """Serve more models than fit at once behind one OpenAI endpoint. SIGHUP reloads the file."""
    with importing_extra("gateway", "This command needs the gateway's packages"):
        from ray_ckpt.gateway import server
    if tls_key is not None and tls_cert is None:
        raise ConfigError("--tls-key needs --tls-cert.")
    tls = None if tls_cert is None else server.TlsFiles(tls_cert, tls_key)
    server.main(file, host, port, allow_unauthenticated, tls)


def api_key(
    name: Annotated[str, typer.Argument(help="The key's name in the access log and the metrics.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A model that it may use. Repeatable. Default: all.")
    ] = None,
    max_requests: Annotated[
        int | None, typer.Option(min=1, help="How many requests it may have open at once.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="Make it an administrator's key.")] = False,
) -> None:
    """Print a new API key for the gateway, and on standard error its entry for the models file."""
    import yaml

    from ray_ckpt.gateway import keys

    if not keys.is_name(name):
        raise ConfigError(f"This name cannot be used: {keys.NAME_RULE}")
    if admin and model:
        raise ConfigError("An administrator may use every model.", fix="Take out --model.")
    key = f"ckpt-{secrets.token_hex(24)}"
    entry = {
        "sha256": keys.hash_of(key.encode()),
        "models": model,
        "max_requests": max_requests,
        "admin": admin,
    }
    given = {field: value for field, value in entry.items() if value}
    text = yaml.safe_dump({name: given}, sort_keys=False, allow_unicode=True)
    print(key, flush=True)
    print("  # Put this under `keys:` in the models file, and reload the gateway.", file=sys.stderr)
    print(textwrap.indent(text, "  "), end="", file=sys.stderr)
