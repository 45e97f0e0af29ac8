"""Gives a command one flag for each field that users may set."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from ray_ckpt.fields import Field
from ray_ckpt.front_end import FrontEnd

Subcommand = Callable[..., None]
_FLAG_TYPES = {tuple: list[str] | None, bool: bool | None}


def with_flags(known: Mapping[str, Field]) -> Callable[[Subcommand], Subcommand]:
    """A decorator. It replaces `**flags` with those flags, in the signature that Typer reads."""

    def decorate(command: Subcommand) -> Subcommand:
        signature = inspect.signature(command)
        parameters = [it for it in signature.parameters.values() if it.kind is not it.VAR_KEYWORD]
        for name, field in known.items():
            flag = FrontEnd.COMMAND.spell(name)
            option = typer.Option(flag, metavar=field.setting.placeholder, help=field.help)
            annotation = Annotated[_FLAG_TYPES.get(field.kind, str | None), option]  # type: ignore[valid-type]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def read_flags(flags: Mapping[str, Any], known: Mapping[str, Field]) -> dict[str, Any]:
    """Return the checked values of the flags that were given."""
    return {
        name: known[name].read(FrontEnd.COMMAND.spell(name), text)
        for name, text in flags.items()
        if text is not None
    }
