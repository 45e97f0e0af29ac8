"""Reads the values that users give for the fields of a struct.

A field that users may set has a `Setting` in its annotation. Keyword arguments, flags and the keys
of a file are all derived from that one annotation, and msgspec checks a value against its type.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from ray_ckpt.errors import ConfigError


class Setting(msgspec.Struct, frozen=True):
    """Marks a field that users may set, and describes it to them."""

    takes: str  # completes the sentence "NAME takes ...", which is the error for a wrong value
    placeholder: str = ""  # stands for the value in --help
    help: str = ""


# No string may contain a NUL character, since it may become an argument, a path or a variable.
Text = Annotated[str, Meta(pattern=r"\A[^\0]*\Z")]
Nonblank = Annotated[str, Meta(pattern=r"\A\s*[^\s\0][^\0]*\Z")]

Count = Annotated[int, Meta(ge=0), Setting("a whole number, 0 or more")]
PositiveCount = Annotated[int, Meta(ge=1), Setting("a whole number, 1 or more")]
Seconds = Annotated[float, Meta(ge=0), Setting("a number of seconds, such as 300 or 0.5, or never")]

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FROM_TEXT: dict[type, Callable[[str], object]] = {
    bool: lambda text: TRUTH[text.lower()],
    int: int,
    float: lambda text: float("inf" if text.lower() in ("never", ".inf") else text),
    dict: msgspec.json.decode,
}


class Field:
    """The type and the `Setting` of one field."""

    def __init__(self, annotation: Any) -> None:
        parts = list(_parts_of(annotation))
        self.annotation = annotation
        self.setting = next(part for part in parts if isinstance(part, Setting))
        origins = (get_origin(part) or part for part in parts)
        # The plain type, without annotations and without `| None`, such as int, tuple or Literal.
        self.kind = next(it for it in origins if it not in (Annotated, Union, UnionType))
        self.has_any_values = Any in parts  # as a dict[str, Any] has
        self.help = f"{self.setting.help} Repeatable." if self.kind is tuple else self.setting.help

    def check(self, name: str, value: Any) -> Any:
        """Return the value in the field's type. Raise a ConfigError that calls it `name`."""
        given = value
        if self.kind is tuple:
            is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
            given = [_path_as_text(it) for it in (value if is_list else [value])]
        try:
            return msgspec.convert(_path_as_text(given), self.annotation)
        except (msgspec.ValidationError, UnicodeError):
            # Free text may contain a secret, so only a number or a choice is repeated.
            if self.kind in (str, tuple, dict) or not isinstance(value, str | int | float):
                raise ConfigError(f"{name} takes {self.setting.takes}.") from None
            raise ConfigError(f"{name} is {value!r}. It takes {self.setting.takes}.") from None

    def read(self, name: str, text: Any) -> Any:
        """Like `check`, for a flag or a file, where a number or a truth value is text too."""
        if isinstance(text, str) and self.kind in _FROM_TEXT:
            with suppress(ValueError, KeyError, RecursionError, msgspec.DecodeError):
                text = _FROM_TEXT[self.kind](text)  # if this fails, `check` refuses the text
        return self.check(name, text)


def of(struct: type) -> dict[str, Field]:
    """Return the fields of a struct that users may set, by name."""
    return {
        name: Field(annotation)
        for name, annotation in get_type_hints(struct, include_extras=True).items()
        if any(isinstance(part, Setting) for part in _parts_of(annotation))
    }


def check(fields: Mapping[str, Field], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check keyword arguments. One whose value is None counts as not given, and is left out."""
    for name in given:
        check_name(name, fields, f"There is no setting {name}.")
    return {name: fields[name].check(name, it) for name, it in given.items() if it is not None}


def check_name(name: str, known: Collection[str], problem: str) -> None:
    """Refuse a name that is not known, and suggest the one that was probably meant."""
    if name not in known:
        import difflib

        similar = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
        advice = f"Did you mean {similar[0]}?" if similar else f"Use: {', '.join(known)}."
        raise ConfigError(problem, fix=advice)


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yield an annotation and everything that is nested in it, the outermost first."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts_of(argument)


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
