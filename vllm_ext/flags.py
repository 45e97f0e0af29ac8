"""Reads the flags of `vllm serve` as vLLM would, without importing it."""

import re
from collections.abc import Sequence
from typing import Any

from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.flags import Flags, json_or_text, read, take_config
from ray_ckpt.workloads.server.grammar import Flag, Grammar

_TAKE_JSON = ("loads", "parse_dataclass", "union_dict_and_str")
_JSON_FIELDS = ("speculative_config", "default_mm_loras")  # their converters are anonymous


def parse(argv: Sequence[str], grammar: Grammar) -> Flags:
    if "--omni" in argv:
        raise Declined("--omni starts another server.")
    words = _with_config(_model_first(list(argv)), grammar)
    words, dotted = _take_dotted([new for word in words for new in _respelt(word)])
    flags = read(words, grammar, _convert, positional="--model")
    # vLLM gathers `--flag.key value` into JSON that replaces the flag's. It gets them as they were
    # typed, so they share a snapshot only with the same spelling.
    for field in {_field(name, grammar) for name, _ in dotted}:
        pairs = [[name, text] for name, text in dotted if _field(name, grammar) == field]
        flags.values[field] = {".": pairs}
    flags.typed += [(_field(name, grammar), [f"{name}={text}"]) for name, text in dotted]
    return flags


def member(value: Any, key: str) -> str | None:
    """The text under `key` in the value of a JSON flag, however it was spelt."""
    if not isinstance(value, dict):
        return None
    texts = [text for name, text in value.get(".", ()) if name.partition(".")[2] == key]
    found = texts[-1].strip('"') if texts else value.get(key)
    return found if isinstance(found, str) else None


def _model_first(words: list[str]) -> list[str]:
    for at, word in enumerate(words):
        if word == "--model" and words[at + 1 :]:
            return [words[at + 1], *words[:at], *words[at + 2 :]]
        if word.startswith("--model="):
            return [word.removeprefix("--model="), *words[:at], *words[at + 1 :]]
    return words


def _with_config(words: list[str], grammar: Grammar) -> list[str]:
    """The flags of a --config file follow the model, so that those on the command line win."""
    if "--config" not in words:
        return words
    import json

    path, config, rest = take_config(words)
    if config is None:
        raise WrongFlags(f"{path} is empty")
    merged = []
    for key, value in config.items():
        if value is False:
            merged += [f"--no-{key}"] if key in grammar.config_switches else []
        elif value is True:
            merged.append(f"--{key}")
        elif isinstance(value, list):
            merged += [f"--{key}", *map(str, value)] if value else []
        else:
            merged += [f"--{key}", json.dumps(value) if isinstance(value, dict) else str(value)]
    model = [] if words[0].startswith("-") else words[:1]
    if not model and "--model" not in merged:
        raise WrongFlags(f"neither the first argument nor {path} names a model")
    return [*model, *merged, *rest[len(model) :]]


def _respelt(word: str) -> list[str]:
    """Underscores in a flag's name are dashes, and -O3 is --optimization-level 3."""
    if word.startswith("-O"):
        level = word[2:].removeprefix("=")
        return ["--optimization-level", *filter(None, [level])]
    return [re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), word)]


def _take_dotted(words: list[str]) -> tuple[list[str], list[tuple[str, str]]]:
    plain, dotted, rest = [], [], iter(words)
    for word in rest:
        name, equals, text = word.partition("=")
        if not (name.startswith("-") and "." in name):
            plain.append(word)
        elif (value := text if equals else next(rest, None)) is None:
            raise WrongFlags(f"{name} needs a value")
        else:
            dotted.append((name, value))
    return plain, dotted


def _field(dotted: str, grammar: Grammar) -> str:
    option = dotted.partition(".")[0]
    if option not in grammar.flags:
        raise WrongFlags(f"{option} is not the whole name of a flag")
    return grammar.flags[option].dest


def _convert(flag: Flag, text: str) -> Any:
    if flag.type == "_optional_type" and text in ("", "None"):
        return None
    if flag.type == "human_readable_int_or_auto" and text.strip().lower() == "auto":
        return -1
    if flag.type in ("human_readable_int", "human_readable_int_or_auto"):
        return _amount(text.strip())
    return json_or_text(text) if flag.type in _TAKE_JSON or flag.dest in _JSON_FIELDS else text


def _amount(text: str) -> int:
    """32k is 32,000, and 32K is 32,768."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", text):
        return int(float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    if match := re.fullmatch(r"(\d+)([KMGT])", text):
        return int(match[1]) << 10 * ("KMGT".index(match[2]) + 1)
    return int(text)
