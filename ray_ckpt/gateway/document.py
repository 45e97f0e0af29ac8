"""Reads a YAML file into values that know their line and key, so that an error can name both.

A value is read as the type that its key needs, not as the type that YAML would guess. So a name
such as `no` or `1.10` stays text.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import yaml

from ray_ckpt import fields
from ray_ckpt.errors import ConfigError
from ray_ckpt.fields import Field

_LARGEST = 1 << 20
# As in a shell, only a # at the start of a word begins a comment. shlex also takes one inside it.
_COMMENT_OR_WORD = re.compile(r"""#[^\n]*|\\\n|((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+)""", re.S)


def load(path: str) -> "Value":
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise ConfigError(f"{path} is larger than 1 MiB, so it cannot be a models file.")
    try:
        node = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the file, which may have secrets
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        what = ", ".join(filter(None, [error.context, error.problem]))
        fix = "Quote a value that contains JSON or a colon." if "mapping values" in what else ""
        problem = f"{path}, line {line}: this is not valid YAML ({what})."
        raise ConfigError(problem, fix=fix) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML text.", fix="Save it as UTF-8.") from None
    if node is None:
        raise ConfigError(f"{path} is empty.", fix="It needs `models`.")
    return Value(path, "", node.start_mark.line + 1, node)


class Value:
    """One node of the file. No message repeats its text, since that may be a secret."""

    def __init__(self, path: str, key: str, line: int, node: Any) -> None:
        self._path = path
        self._key = key  # with those of its parents, as in "models.chat.port"
        self._line = line
        self._node = node
        self.is_blank = node.tag.endswith(":null")
        self.is_mapping = isinstance(node, yaml.MappingNode)

    def refuse(self, problem: str, fix: str = "") -> NoReturn:
        key = f", {self._key}" if self._key else ""
        raise ConfigError(f"{self._path}, line {self._line}{key}: {problem}", fix=fix)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add this value's line and key to the errors that are raised in the block."""
        try:
            yield
        except ConfigError as error:
            self.refuse(error.problem, error.fix)
        except (yaml.YAMLError, ValueError, RecursionError):
            self.refuse("this is not valid YAML.")

    def items(self) -> dict[str, "Value"]:
        if not self.is_mapping:
            self.refuse("this must be a mapping of `key: value`, with a space after each colon.")
        # Only a key that `<<` brings in may repeat another. An alias visits the same node again.
        if not getattr(self._node, "is_merged", False):
            lines: dict[str, int] = {}
            for name, item in self._children():
                if name in lines:
                    item.refuse(f"this is on line {lines[name]} already.")
                lines[name] = item._line
            with self.blamed():
                yaml.SafeLoader("").flatten_mapping(self._node)
            self._node.is_merged = True
        return dict(self._children())

    def settings(self, known: Collection[str]) -> dict[str, "Value"]:
        """Return the items that are not blank, and refuse a key that is not known."""
        items = self.items()
        for name, item in items.items():
            with item.blamed():
                fields.check_name(name, known, "there is no such key.")
        return {name: item for name, item in items.items() if not item.is_blank}

    def read(self, name: str, field: Field) -> Any:
        """Return the value in the field's type."""
        # A nested list or mapping is left as a list of nodes, which no field accepts.
        given = self._node.value
        if self.is_mapping:
            given = {key: item._node.value for key, item in self.items().items()}
        elif isinstance(self._node, yaml.SequenceNode):
            given = [node.value for node in self._node.value]
        with self.blamed():
            if self.is_mapping and field.has_any_values:
                given = yaml.SafeLoader("").construct_document(self._node)
            return field.read(name, given)

    def words(self) -> Any:
        """Return a list as it is. Split a string with a shell's quoting, and expand nothing."""
        if not isinstance(self._node, yaml.ScalarNode):
            return [node.value for node in self._node.value] if not self.is_mapping else None
        text = self._node.value
        # YAML removes comments itself, except from a block that begins with | or >.
        if self._node.style == "|":
            text = _COMMENT_OR_WORD.sub(r"\1", text)
        elif self._node.style == ">" and any(
            match[0].startswith("#") for match in _COMMENT_OR_WORD.finditer(text)
        ):
            self.refuse(
                "the > joins these lines, so the comment among them has no end.",
                fix="Write | in place of >. If the # is part of an argument, quote that argument.",
            )
        try:
            words = shlex.split(text.replace("\\\n", ""))
        except ValueError as error:
            self.refuse(f"cannot split this into words ({error}).", fix="Write it as a list.")
        if any(word.startswith(" -") for word in words):
            self.refuse(
                "YAML has joined these lines already.", fix="Take out the \\ at their ends."
            )
        return words

    def _children(self) -> Iterator[tuple[str, "Value"]]:
        for key, node in self._node.value:
            if not isinstance(key, yaml.ScalarNode):
                self.refuse("a key must be one value.", fix="Put JSON in quotes.")
            path = f"{self._key}.{key.value}" if self._key else key.value
            yield key.value, Value(self._path, path, key.start_mark.line + 1, node)


def read(given: Mapping[str, Value], known: Mapping[str, Field]) -> dict[str, Any]:
    """Return the checked values of those keys in `given` that are fields in `known`."""
    return {name: value.read(name, known[name]) for name, value in given.items() if name in known}
