"""Reads a file of requests in JSON Lines, as people save them."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ray_ckpt.errors import ConfigError


def read(path: str) -> list[tuple[str, Any]]:
    """Each value, with the file and line that an error should name."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    requests = [(f"{path}, line {line}", value) for line, value in _values(path, text)]
    if not requests:
        raise ConfigError(f"{path} holds no request. Write one JSON object on each line.")
    return requests


def _values(path: str, text: str) -> Iterator[tuple[int, Any]]:
    """JSON values one after the other, however they are indented, or one array of them."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder, begins, at, line = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 0, 1
    while found := begins.search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{path}, line {error.lineno}: not JSON ({error.msg}, column {error.colno}). "
                "Write one JSON object on each line."
            ) from None
        for item in value if isinstance(value, list) else [value]:
            yield line, item
        line += text.count("\n", found.start(), at)
