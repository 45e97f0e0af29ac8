"""ray-ckpt launch: runs any server command from a snapshot."""

from typing import Annotated, Any, get_args

import msgspec
import typer

from ray_ckpt.cli.store_options import StorageOptions, Store, parse_options
from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.settings import Mode, Options

_MODES = (*get_args(Mode), "create")


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def launch(
    command: Annotated[list[str], typer.Argument(help="After --, the server and its arguments.")],
    port: Annotated[int, _option("N", "The TCP port on which the command listens.")],
    ready: Annotated[
        str | None, _option("PATH", "Ready when this answers 200. Default: when the port accepts.")
    ] = None,
    listen: Annotated[
        str | None, _option("HOST:PORT", "Where to publish it. Default: where the command binds.")
    ] = None,
    warmup: Annotated[
        str | None, _option("FILE", "Requests to warm it up and check a restore, as JSON Lines.")
    ] = None,
    timeout: Annotated[
        float | None, _option("SECONDS", "Wait this long for it to be ready, even if it is idle.")
    ] = None,
    mode: Annotated[str | None, _option("WORD", f"{', '.join(_MODES)}. Default: auto.")] = None,
    store: Store = None,
    storage_options: StorageOptions = None,
    ignore: Annotated[
        list[str] | None, _option("PATTERN", "A variable or a path that may change. Repeatable.")
    ] = None,
    depends_on: Annotated[
        list[str] | None, _option("LOCATION", "A path or URL whose change is a miss. Repeatable.")
    ] = None,
    version: Annotated[str | None, _option("TEXT", "Change it to get a new snapshot.")] = None,
) -> None:
    """Run an HTTP or TCP server from a snapshot. The first launch starts it and takes one."""
    from ray_ckpt.workloads.command import launcher
    from ray_ckpt.workloads.command.spec import Spec, parse_address

    if mode is not None and mode not in _MODES:
        raise ConfigError(f"--mode is {mode!r}. Use one of: {', '.join(_MODES)}.")
    chosen: Any = "auto" if mode == "create" else mode
    options = Options.parse(
        store=store,
        storage_options=parse_options(store, storage_options).storage_options,
        version=version,
        depends_on=depends_on or (),
        ignore=ignore or (),
        network="private",
        mode=chosen,
    )
    launcher.main(
        Spec.parse(command, port, ready, warmup, timeout),
        None if listen is None else parse_address(listen),
        msgspec.structs.replace(options, publishing=mode == "create", front_end=FrontEnd.COMMAND),
    )


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(launch)
