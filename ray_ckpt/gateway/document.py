"""A YAML file's values, each of which knows its line and key.

A value is read by what its key needs, not by YAML's guess: `no` and `1.10` stay text.
"""

import difflib
import math
import shlex
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

import yaml

from ray_ckpt.errors import ConfigError

T = TypeVar("T")
_LARGEST = 1 << 20
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load(path: str) -> "Value":
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise ConfigError(f"{path} is larger than 1 MiB, so it is no file of models.")
    try:
        node = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the file, secrets and all
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        what = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Quote a value that holds JSON or a colon." * ("mapping values" in what)
        raise ConfigError(f"{path}, line {line}: this is not valid YAML ({what}).{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML text. Save it as UTF-8.") from None
    if node is None:
        raise ConfigError(f"{path} is empty. It needs `models`.")
    return Value(path, "", node.start_mark.line + 1, node)


class Value:
    """No message repeats a value, since it may be a secret."""

    def __init__(self, path: str, key: str, line: int, node: Any) -> None:
        self._path, self._key, self._line, self._node = path, key, line, node

    @property
    def is_blank(self) -> bool:
        return bool(self._node.tag.endswith(":null"))

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    def refuse(self, problem: str) -> NoReturn:
        key = f", {self._key}" if self._key else ""
        raise ConfigError(f"{self._path}, line {self._line}{key}: {problem}")

    def checked(self, parse: Callable[[], T]) -> T:
        """Gives another parser's error this place."""
        try:
            return parse()
        except ConfigError as error:
            self.refuse(str(error))

    def items(self) -> dict[str, "Value"]:
        if not self.is_mapping:
            self.refuse("this must be a mapping of `key: value`, with a space after each colon.")
        if not getattr(self._node, "is_merged", False):
            self._refuse_repeats()
            self._construct(lambda loader: loader.flatten_mapping(self._node))
            self._node.is_merged = True  # what `<<` brought in may now repeat a key
        return {self._name(key): self._child(key, node) for key, node in self._node.value}

    def settings(self, known: Collection[str]) -> dict[str, "Value"]:
        """The items that are not blank."""
        items = self.items()
        for name, value in items.items():
            if name not in known:
                near = difflib.get_close_matches(name.lower(), known, 1)
                hint = f"Did you mean {near[0]}?" if near else f"Use: {', '.join(known)}."
                value.refuse(f"there is no such key. {hint}")
        return {name: value for name, value in items.items() if not value.is_blank}

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            self.refuse("this must be one value. Put JSON in quotes.")
        if "\0" in self._node.value:
            self.refuse("take out the NUL character.")
        return str(self._node.value)

    def texts(self) -> list[str]:
        """A list, or one value."""
        nodes = self._node.value if isinstance(self._node, yaml.SequenceNode) else [self._node]
        return [Value(self._path, self._key, it.start_mark.line + 1, it).text() for it in nodes]

    def words(self) -> list[str]:
        """A list, or a text that is split with a shell's quoting and nothing else of a shell."""
        if isinstance(self._node, yaml.SequenceNode):
            return self.texts()
        text = self.text().replace("\\\n", "")
        try:
            words = shlex.split(text)
        except ValueError as error:
            self.refuse(f"cannot split this into words ({error}). Write it as a list.")
        if any(word.startswith(" -") for word in words):
            self.refuse("YAML has joined these lines already. Take out the \\ at their ends.")
        return words

    def truth(self) -> bool:
        if (text := self.text().lower()) not in _TRUTH:
            self.refuse("this must be true or false.")
        return _TRUTH[text]

    def count(self, least: int) -> int:
        text = self.text()
        if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= least):
            self.refuse(f"this must be a whole number, {least} or more.")
        return int(text)

    def seconds(self) -> float:
        text = self.text().lower()
        try:
            seconds = math.inf if text in ("never", ".inf") else float(text)
        except ValueError:
            seconds = math.nan
        if not seconds >= 0:
            self.refuse("this must be a number of seconds, such as 300 or 0.5, or never.")
        return seconds

    def plain(self) -> Any:
        """As YAML reads it."""
        return self._construct(lambda loader: loader.construct_document(self._node))

    def _construct(self, step: Callable[[Any], T]) -> T:
        try:
            return step(yaml.SafeLoader(""))
        except (yaml.YAMLError, ValueError, RecursionError):
            self.refuse("this is not valid YAML.")

    def _refuse_repeats(self) -> None:
        lines: dict[str, int] = {}
        for key, node in self._node.value:
            if (name := self._name(key)) in lines:
                self._child(key, node).refuse(f"this is on line {lines[name]} already.")
            lines[name] = key.start_mark.line + 1

    def _name(self, key: Any) -> str:
        return Value(self._path, self._key, key.start_mark.line + 1, key).text()

    def _child(self, key: Any, node: Any) -> "Value":
        name = f"{self._key}.{self._name(key)}" if self._key else self._name(key)
        return Value(self._path, name, key.start_mark.line + 1, node)
