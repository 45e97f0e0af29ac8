"""Asks a server about its command line, so that later launches need not import it."""

import argparse
import logging
import sys
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from ray_ckpt.workloads.server.grammar import Flag, Grammar

_PLAIN = (bool, int, float, str, type(None))
_STORING = ("_StoreAction", "DeprecatedAliasStoreAction")


def main(grammar: Callable[[], Grammar], check: Callable[[list[str]], None]) -> None:
    """`describe FD` writes the grammar to that descriptor.

    `check FLAGS...` ends with the server's own error and status if the flags are wrong.
    """
    verb, *rest = sys.argv[1:]
    if verb == "check":
        check(rest)
        return
    logging.disable(logging.WARNING)  # trying a deprecated flag logs one
    with open(int(rest[0]), "wb") as out:
        out.write(msgspec.json.encode(grammar()))


def describe(parser: argparse.ArgumentParser, without_default: Collection[str]) -> Grammar:
    """For the fields in `without_default`, no value is the same as leaving the flag out."""
    flags = {
        option: _flag(parser, action, option)
        for option, action in parser._option_string_actions.items()
    }
    defaults: dict[str, Any] = {}
    for action in parser._actions:
        plain = isinstance(action.default, _PLAIN) and action.default is not argparse.SUPPRESS
        if plain and action.dest not in without_default:
            defaults.setdefault(action.dest, action.default)
    return Grammar(flags, defaults)


def _flag(parser: argparse.ArgumentParser, action: argparse.Action, option: str) -> Flag:
    if action.dest == "help" or getattr(action, "error_message", None):
        return Flag(action.dest, action.nargs, rejected=True)
    if action.nargs == 0:
        effect = argparse.Namespace()
        action(parser, effect, [], option)
        return Flag(action.dest, 0, sets={k: _plain(v) for k, v in vars(effect).items()})
    converter = getattr(action.type, "__name__", "str")
    listed = action.choices and converter in ("str", "int")
    return Flag(
        action.dest,
        action.nargs,
        type=converter if type(action).__name__ in _STORING else None,
        choices=sorted(map(str, action.choices or ())) if listed else None,
    )


def _plain(value: Any) -> Any:
    return value if isinstance(value, _PLAIN) else repr(value)
