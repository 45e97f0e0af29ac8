"""ray-ckpt load, unload, restart and logs, which steer one model of a running gateway."""

import time
from contextlib import suppress
from typing import Annotated
from urllib.parse import quote

import typer

Model = Annotated[str, typer.Argument(help="The model's name in the models file, or an alias.")]
Url = Annotated[str, typer.Option(envvar="RAY_CKPT_URL", help="The gateway's URL.")]

_URL = "http://127.0.0.1:8000"
_FOLLOW_SECONDS = 0.3


def load(model: Model, url: Url = _URL) -> None:
    """Start or wake a model of a running gateway, and wait until it is awake."""
    began = time.monotonic()
    name = _call(url, "POST", "load", model)["model"]
    print(f"{name} is awake after {time.monotonic() - began:.2f} s.")


def unload(model: Model, url: Url = _URL) -> None:
    """Make a model of a running gateway leave the GPU, once its running requests have ended."""
    print(f"{_call(url, 'POST', 'unload', model)['model']} is unloaded.")


def restart(model: Model, url: Url = _URL) -> None:
    """Stop a model of a running gateway, and start it as the models file describes it."""
    _call(url, "POST", "restart", model)
    load(model, url)


def logs(
    model: Model,
    url: Url = _URL,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more output.")] = False,
) -> None:
    """Print the latest output of a model's server in a running gateway."""
    query = ""
    with suppress(KeyboardInterrupt):
        while True:
            excerpt = _call(url, "GET", "logs", model, query)
            print(excerpt["text"], end="", flush=True)
            if not follow:
                return
            query = f"?after={quote(excerpt['cursor'])}"
            time.sleep(_FOLLOW_SECONDS)


def _call(url: str, method: str, verb: str, model: str, query: str = "") -> dict[str, str]:
    from ray_ckpt.cli.gateway_client import GatewayClient

    path = f"/admin/{verb}/{quote(model, safe='', errors='replace')}{query}"
    return GatewayClient(url).call(method, path, dict[str, str])
