"""ray-ckpt launch: runs any server command from a snapshot."""

import re
from typing import Annotated, Any

import typer

from ray_ckpt.cli.setting_flags import read_flags, with_flags
from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server.spec import ServerSpec, settings_for

_SETTINGS = settings_for("command", FrontEnd.COMMAND)


@with_flags(_SETTINGS)
def launch(
    command: Annotated[list[str], typer.Argument(help="After --, the server and its arguments.")],
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to publish it. Default: where it binds."),
    ] = None,
    **flags: Any,
) -> None:
    """Run an HTTP or TCP server from a snapshot. The first launch starts it and takes one."""
    from ray_ckpt.workloads.command import launcher

    spec = ServerSpec.parse("command", command, FrontEnd.COMMAND, read_flags(flags, _SETTINGS))
    launcher.main(spec, None if listen is None else parse_address(listen))


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s/]+)):([0-9]{1,5})", text)
    if not found or int(found[3]) > 0xFFFF:
        raise ConfigError(
            f"--listen is {text!r}.", fix="Give HOST:PORT, such as 127.0.0.1:8001 or [::]:8001."
        )
    return found[1] or found[2], int(found[3])
