"""Reads SGLang's flags as SGLang would, without importing it."""

import re
from collections.abc import Sequence
from typing import Any

from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.flags import Flags, json_or_text, read, take_config
from ray_ckpt.workloads.server.grammar import Flag, Grammar

_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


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
    flags = read(_with_config(as_launch_server(argv), grammar), grammar, _convert)
    if "model_path" not in flags.values:
        raise WrongFlags("--model-path is missing")
    return flags


def _convert(flag: Flag, text: str) -> Any:
    if flag.type == "human_readable_int":
        return _amount(text)
    return json_or_text(text) if _takes_json(flag) else text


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

    path, config, rest = take_config(words)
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
    return merged + rest
