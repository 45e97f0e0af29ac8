"""Asks SGLang about its command line, so that later launches need not import it.

describe FD      writes the grammar to that descriptor
check FLAGS...   ends with SGLang's own error and status if the flags are wrong
"""

import argparse
import logging
import sys
from typing import Any

import msgspec

from sglang_ext.grammar import Flag, Grammar
from sglang_ext.inside import private

_PLAIN = (bool, int, float, str, type(None))
_STORING = ("_StoreAction", "DeprecatedAliasStoreAction")
# SGLang looks at whether these were typed, so their default is not the same as leaving them out.
_NOTICED = ("radix_eviction_policy", "fuseep_mode")


def describe(parser: argparse.ArgumentParser, switches: list[str], refused: list[str]) -> Grammar:
    flags: dict[str, Flag] = {}
    defaults: dict[str, Any] = {}
    for action in parser._actions:
        for option in action.option_strings:
            flags[option] = _flag(parser, action, option)
        plain = isinstance(action.default, _PLAIN) and action.default is not argparse.SUPPRESS
        if plain and action.dest not in _NOTICED:
            defaults.setdefault(action.dest, action.default)
    return Grammar(flags, defaults, switches, refused)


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


def main() -> None:
    verb, *rest = sys.argv[1:]
    private.load_plugins()  # they can add choices
    if verb == "check":
        private.check_flags(rest)
        return
    logging.disable(logging.WARNING)  # trying a deprecated flag logs one
    with open(int(rest[0]), "wb") as out:
        out.write(msgspec.json.encode(describe(*private.command_line())))


if __name__ == "__main__":
    main()
