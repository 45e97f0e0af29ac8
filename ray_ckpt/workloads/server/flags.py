"""Finds the flags that the launcher needs in a server's command line and its --config file.

The server's own parser takes seconds to import, so a restore cannot use it. The launcher reads only
the flags in a `FlagTable`. All others reach the server and the lookup key as they were typed.
Before a capture, inside/flag_check.py has the real parser confirm that nothing was overlooked.

No error in this module repeats a value, because any value may be a secret.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from ray_ckpt.inputs.key.identity import key_of
from ray_ckpt.workloads.server.errors import WrongFlags

# As in argparse, a word that starts with a dash is a flag, unless it is a negative number.
_FLAG_START = re.compile(r"-(?![\d.]*$)")
_FLAG_NAME = re.compile(r"--?[A-Za-z][\w-]*(\.\S*)?")
# A flag with such a name may be a misspelt secret, as in --apikey, or a secret of a later version.
_SECRET_NAME = re.compile(r"(keys?|token|secret|password|credentials?)\b", re.IGNORECASE)


class FlagTable(msgspec.Struct, frozen=True, kw_only=True):
    """What the launcher knows about one server's flags.

    A field is the name that the server's parser gives a setting: `tp_size` for --tp-size.
    """

    fields: Collection[str]  # all that the launcher reads
    aliases: dict[str, str]  # the field of each flag that is not named after its field
    model_field: str  # the field that is set by a first argument without a flag
    # Flags that the launcher adds, with their fields. A version without the field does not get one.
    added_if_supported: dict[str, str]
    none_words: Collection[str] = ()  # values that the server reads as "not set"


class Flag(msgspec.Struct, frozen=True, kw_only=True):
    """One flag of the command line, or one entry of the --config file."""

    name: str  # such as "--port", or "--config port" for an entry of the file
    field: str | None  # None if the flag is not in the table
    values: list[str]
    words: list[str] = []  # as typed, if it is from the command line
    config: dict[Any, Any] = {}  # as written, if it is from the file

    @property
    def member(self) -> str:
        """The key in vLLM's `--flag.key value`, which sets one member of a JSON flag."""
        return self.name.partition(".")[2]


class Flags:
    """A server's flags in the order in which it reads them, so that a later one wins."""

    def __init__(self, flags: list[Flag], table: FlagTable) -> None:
        self._flags = flags
        self._table = table

    def given(self, field: str) -> list[Flag]:
        return [flag for flag in self._flags if flag.field == field]

    def values(self, field: str) -> list[str]:
        """The value of a flag that takes a list. Empty if the flag is not given."""
        values: list[str] = []
        for flag in self.given(field):
            if not flag.values:
                raise WrongFlags(f"{flag.name} needs a value")
            if flag.member:
                raise WrongFlags(f"{flag.name} sets a member of a flag that takes no JSON")
            values = flag.values
        return values

    def text(self, field: str) -> str | None:
        """The value of a flag that takes exactly one."""
        for flag in self.given(field):
            if len(flag.values) > 1:
                raise WrongFlags(f"{flag.name} takes one value, and a model must come first")
        values = self.values(field)
        return values[0] if values and values[0] not in self._table.none_words else None

    def number(self, field: str, default: int) -> int:
        try:
            return int(self.text(field) or "") if self.given(field) else default
        except ValueError:
            raise WrongFlags(f"{self.given(field)[-1].name} takes a whole number") from None

    def model(self) -> str:
        if model := self.text(self._table.model_field):
            return model
        raise WrongFlags("the model is missing, or is not the first argument")

    def without(self, fields: Collection[str]) -> "Flags":
        return Flags([flag for flag in self._flags if flag.field not in fields], self._table)

    def words(self) -> list[str]:
        """The command line. Here --config is followed by the file's text, and not by its path."""
        words = [word for flag in self._flags for word in flag.words]
        if config := {key: value for flag in self._flags for key, value in flag.config.items()}:
            import yaml

            words += ["--config", yaml.safe_dump(config, sort_keys=False, width=math.inf)]
        return words

    def by_name(self) -> dict[str, Any]:
        """Each flag's value for the lookup key, so that a miss can name the flag that changed."""
        named: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for flag in self._flags:
            name = flag.name.lstrip("-").replace("_", "-")
            counts[name] += 1
            if counts[name] > 1:
                name += f" ({counts[name]})"
            if flag.member or _SECRET_NAME.search(flag.name):
                # The value may be a secret, and the lookup key shows only a digest of a mapping.
                named[name] = {flag.member: flag.values}
            else:
                named[name] = flag.values[0] if len(flag.values) == 1 else flag.values or True
        return named

    def sequence(self) -> dict[str, str]:
        """The flags' order, as a part of the lookup key.

        Two flags that are not in the table may set the same field, and then the later one wins.
        """
        names = [(flag.name, len(flag.values)) for flag in self._flags]
        return {"the sequence of flags": key_of({"names": repr(names)})}


def read(words: Sequence[str], table: FlagTable) -> Flags:
    """Raises WrongFlags if it is not certain how the server would read these words."""
    if words and not _FLAG_START.match(words[0]):
        words = [flag_for(table.model_field), *words]
    groups: list[list[str]] = []  # each flag, with the values that follow it
    for word in words:
        if _FLAG_START.match(word):
            groups.append([word])
        else:
            groups[-1].append(word)
    # Neither server reads the file for --config=PATH, or for an abbreviation of --config.
    paths = [group[1:] for group in groups if group[0] == "--config"]
    typed = [_from_command_line(group, table) for group in groups if group[0] != "--config"]
    entries = [(key, value) for key, value in _load_config(paths).items() if value != []]
    return Flags([*(_from_config(key, value, table) for key, value in entries), *typed], table)


def flag_for(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _from_command_line(words: list[str], table: FlagTable) -> Flag:
    name, equals, value = words[0].partition("=")
    if not _FLAG_NAME.fullmatch(name):
        raise WrongFlags("an argument starts with a dash, but is not the name of one flag")
    if equals and words[1:]:
        raise WrongFlags(f"{name} is followed by a value without a flag")
    option, dot, member = name.partition(".")
    option = option.replace("_", "-")
    values = [value] if equals else words[1:]
    return Flag(name=option + dot + member, field=_field(option, table), values=values, words=words)


def _from_config(key: Any, value: Any, table: FlagTable) -> Flag:
    if value is False:  # versions of a server differ in what false means, so leave it unread
        return Flag(name=f"--config {key}: false", field=None, values=[], config={key: value})
    if isinstance(value, list):
        values = [str(item) for item in value]
    elif isinstance(value, dict):
        import json

        values = [json.dumps(value, default=repr)]  # unlike msgspec, it tells .inf from null
    else:
        values = [] if value is True else [str(value)]
    field = _field(flag_for(str(key).partition(".")[0]), table)
    return Flag(name=f"--config {key}", field=field, values=values, config={key: value})


def _field(option: str, table: FlagTable) -> str | None:
    """The field that a flag sets, if it is in the table. argparse lets a flag be abbreviated."""
    known = {flag_for(field): field for field in table.fields} | table.aliases
    if option in known:
        return known[option]
    matches = {field for name, field in known.items() if name.startswith(option)}
    if len(matches) > 1:
        raise WrongFlags(f"{option} is short for several flags, so write it in full")
    return matches.pop() if matches else None


def _load_config(paths: list[list[str]]) -> dict[Any, Any]:
    """`paths` has the values of each --config on the command line."""
    if not paths:
        return {}
    import yaml

    if len(paths) > 1 or len(paths[0]) != 1 or not paths[0][0].lower().endswith((".yaml", ".yml")):
        raise WrongFlags("--config takes one YAML file")
    path = paths[0][0]
    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except (OSError, ValueError, yaml.YAMLError):  # YAML's own message would quote the file
        raise WrongFlags(f"cannot read {path} as YAML") from None
    if not isinstance(config, dict | None):
        raise WrongFlags(f"{path} does not contain a mapping of flags to values")
    return config or {}
