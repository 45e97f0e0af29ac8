"""Reads the file of --snapshot-warmup."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ray_ckpt.errors import ConfigError

# Where it is written, its path and its body.
Request = tuple[str, str, dict[str, Any]]

_PATHS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "text": "/generate",
    "input_ids": "/generate",
}


def read(path: str) -> list[Request]:
    try:
        with open(path, "rb") as file:
            data = file.read()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read --snapshot-warmup {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    requests = [_request(f"{path}, line {line}", value) for line, value in _values(path, text)]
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


def _request(where: str, value: Any) -> Request:
    if not isinstance(value, dict):
        raise ConfigError(f"{where}: a request is a JSON object, not {json.dumps(value)[:40]}.")
    if "url" in value or "body" in value:
        url, body = value.get("url"), value.get("body")
        if not (isinstance(url, str) and re.fullmatch("/[!-~]*", url) and isinstance(body, dict)):
            raise ConfigError(
                f'{where}: "url" must be a path such as "/v1/completions", and "body" an object.'
            )
        return where, url, body
    for key, url in _PATHS.items():
        if value.get(key) is not None:
            return where, url, value
    raise ConfigError(
        f"{where}: cannot tell which endpoint this is for. Give it one of the keys "
        f'{", ".join(_PATHS)}, or write {{"url": "/path", "body": {{...}}}}.'
    )
