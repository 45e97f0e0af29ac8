"""Reads SGLang's flags as SGLang would, without importing it."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from sglang_ext.errors import Declined, WrongFlags
from sglang_ext.grammar import Flag, Grammar

_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class Flags(msgspec.Struct):
    values: dict[str, Any]  # by field; those at their default are left out
    typed: list[tuple[str, list[str]]]  # each flag in turn: its field, and words that say it again

    def words(self, without: Sequence[str] = ()) -> list[str]:
        return [word for field, words in self.typed if field not in without for word in words]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WrongFlags(message)


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.seen.append((option_string, values))


def as_launch_server(argv: Sequence[str]) -> list[str]:
    """Turn what only `sglang serve` takes into what `python -m sglang.launch_server` takes."""
    words, rest = [], iter(argv)
    for word in rest:
        name, equals, kind = word.partition("=")
        if word == "--dry-run":
            raise Declined("--dry-run starts no server.")
        if name != "--model-type":
            words.append(word)
        elif (kind := kind if equals else next(rest, "")) not in ("auto", "llm"):
            raise Declined(f"--model-type {kind} is not SGLang's language model server.")
    return ["--model-path", *words] if words and not words[0].startswith("-") else words


def parse(argv: Sequence[str], grammar: Grammar) -> Flags:
    words = _with_config(as_launch_server(argv), grammar)
    flags = Flags({}, [])
    for option, given in _split(words, grammar):
        flag = grammar.flags[option]
        if flag.rejected:
            raise WrongFlags(f"{option} starts no server")
        if flag.sets is not None:
            flags.values.update(flag.sets)
        elif flag.type is None or given is None:  # what it does is unknown, so keep all of it
            earlier = [flags.values[flag.dest]] if flag.dest in flags.values else []
            flags.values[flag.dest] = [*earlier, option, given]
        elif isinstance(given, list):
            flags.values[flag.dest] = [_convert(option, flag, item) for item in given]
        else:
            flags.values[flag.dest] = _convert(option, flag, given)
        again = [f"{option}={given}"] if isinstance(given, str) else [option, *(given or ())]
        flags.typed.append((flag.dest, again))
    if "model_path" not in flags.values:
        raise WrongFlags("--model-path is missing")
    for field, value in list(flags.values.items()):
        if field in grammar.defaults and grammar.defaults[field] == value:
            del flags.values[field]
    return flags


def _split(words: list[str], grammar: Grammar) -> list[tuple[str, Any]]:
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
    seen: list[tuple[str, Any]] = []
    _, unknown = parser.parse_known_args(words, argparse.Namespace(seen=seen))
    if unknown:  # the word after a misspelt --api-key is a secret
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        raise WrongFlags(f"unrecognized arguments: {' '.join(names) or 'a value without a flag'}")
    return seen


def _convert(option: str, flag: Flag, text: str) -> Any:
    value: Any = text  # under a converter that we do not know, equal texts are equal values
    try:
        if flag.type == "int":
            value = int(text)
        elif flag.type == "float":
            value = float(text)
        elif flag.type == "human_readable_int":
            value = _amount(text)
    except ValueError:
        raise WrongFlags(f"{option} takes a number, not {text!r}") from None
    if flag.choices is not None and str(value) not in flag.choices:
        raise WrongFlags(f"{text!r} is not a choice of {option}")
    if text.lstrip().startswith(("{", "[")) and _takes_json(flag):
        try:
            return msgspec.json.decode(text)
        except ValueError:
            return text
    return value


def _takes_json(flag: Flag) -> bool:
    parsed_later = ("json_model_override_args", "model_loader_extra_config")
    return flag.type in ("loads", "json_list_type") or flag.dest in parsed_later


def _amount(text: str) -> int:
    match = re.fullmatch(r"(\d+)(?:\.(\d+)(?!.i))?([kMGT]|[KMGT]i)", text.strip())
    if match is None:
        return int(text)
    whole, fraction, unit = match.groups("")
    return int(int(whole + fraction) * _UNITS[unit] // 10 ** len(fraction))


def _with_config(words: list[str], grammar: Grammar) -> list[str]:
    """The flags of a --config file come first, so that those on the command line win."""
    if "--config" not in words:
        return words
    import json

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
    merged = []
    for key, value in (config or {}).items():
        field = str(key).replace("-", "_")
        if field in grammar.config_refused:
            raise WrongFlags(f"{path} cannot set {key}")
        if isinstance(value, bool) and field in grammar.config_switches:
            merged += [f"--{key}"] if value else []
        elif isinstance(value, list):
            merged += [f"--{key}", *map(str, value)] if value else []
        else:
            merged += [
                f"--{key}",
                json.dumps(value) if isinstance(value, bool | dict) else str(value),
            ]
    return merged + words[:at] + words[at + 2 :]
