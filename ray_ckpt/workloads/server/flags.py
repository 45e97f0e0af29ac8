"""Reads a server's flags as its argparse parser would, without importing the server."""

import argparse
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import msgspec

from ray_ckpt.workloads.server.errors import WrongFlags
from ray_ckpt.workloads.server.grammar import Flag, Grammar

# The value of a flag's text. Where the server's converter is unknown, return the text: equal
# texts are equal values. Raises ValueError for what is not a number.
Convert = Callable[[Flag, str], Any]


class Flags(msgspec.Struct):
    values: dict[str, Any]  # by field; those at their default are left out
    typed: list[tuple[str, list[str]]]  # each flag in turn: its field, and words that say it again

    def words(self, without: Collection[str] = ()) -> list[str]:
        return [word for field, words in self.typed if field not in without for word in words]

    def spelling(self, field: str) -> str | None:
        """The flag as the user typed it, if they did."""
        spelt = {field: words[0].partition("=")[0] for field, words in self.typed}
        return spelt.get(field)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WrongFlags(message)


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.seen.append((option_string, values))


def read(
    words: list[str], grammar: Grammar, convert: Convert, positional: str | None = None
) -> Flags:
    """`positional` is the flag that a word without a flag stands for, and wins over."""
    flags = Flags({}, [])
    for option, given in _split(words, grammar, positional):
        flag = grammar.flags[option]
        if flag.rejected:
            raise WrongFlags(f"{option} starts no server")
        if flag.sets is not None:
            flags.values.update(flag.sets)
        elif flag.type is None or given is None:  # what it does is unknown, so keep all of it
            earlier = [flags.values[flag.dest]] if flag.dest in flags.values else []
            flags.values[flag.dest] = [*earlier, option, given]
        elif isinstance(given, list):
            flags.values[flag.dest] = [_value(option, flag, item, convert) for item in given]
        else:
            flags.values[flag.dest] = _value(option, flag, given, convert)
        again = [f"{option}={given}"] if isinstance(given, str) else [option, *(given or ())]
        flags.typed.append((flag.dest, again))
    for field, value in list(flags.values.items()):
        if field in grammar.defaults and grammar.defaults[field] == value:
            del flags.values[field]
    return flags


def take_config(words: list[str]) -> tuple[str, dict[Any, Any] | None, list[str]]:
    """The file that --config names, what it holds, and the other words."""
    import yaml

    at = words.index("--config")
    path = words[at + 1] if at + 1 < len(words) else ""
    if words.count("--config") > 1 or not path.lower().endswith((".yaml", ".yml")):
        raise WrongFlags("--config takes one YAML file")
    try:
        with open(path) as file:
            config = yaml.safe_load(file)
    except (OSError, ValueError, yaml.YAMLError):  # YAML's message quotes the file, keys and all
        raise WrongFlags(f"cannot read {path} as YAML") from None
    if not isinstance(config, dict | None):
        raise WrongFlags(f"{path} does not hold a mapping")
    return path, config, words[:at] + words[at + 2 :]


def json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text) if text.lstrip().startswith(("{", "[")) else text
    except ValueError:
        return text


def _value(option: str, flag: Flag, text: str, convert: Convert) -> Any:
    try:
        plain = {"int": int, "float": float}.get(flag.type or "")
        value = plain(text) if plain else convert(flag, text)
    except ValueError:
        raise WrongFlags(f"{option} takes a number, not {text!r}") from None
    if flag.choices is not None and str(value) not in flag.choices:
        raise WrongFlags(f"{text!r} is not a choice of {option}")
    return value


def _split(words: list[str], grammar: Grammar, positional: str | None) -> list[tuple[str, Any]]:
    """Let argparse do it. Adding all 700 options takes 30 ms, so add those that could be meant."""
    starts = {word.partition("=")[0] for word in words if word.startswith("-")}
    prefixes = tuple(starts - grammar.flags.keys())
    # The default formatter imports shutil to measure the terminal.
    parser = _Parser(
        add_help=False, formatter_class=lambda prog: argparse.HelpFormatter(prog, width=80)
    )
    for option, flag in grammar.flags.items():
        if option in starts or option.startswith(prefixes):
            nargs: Any = flag.nargs
            parser.add_argument(option, action=_Collect, nargs=nargs, dest="unused")
    if positional:
        parser.add_argument("word", nargs="?")
    seen: list[tuple[str, Any]] = []
    found, unknown = parser.parse_known_args(words, argparse.Namespace(seen=seen))
    if unknown:  # the word after a misspelt --api-key is a secret
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        raise WrongFlags(f"unrecognized arguments: {' '.join(names) or 'a value without a flag'}")
    if positional and found.word is not None:
        seen.append((positional, found.word))
    return seen
