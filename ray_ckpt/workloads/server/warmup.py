"""Reads the file of --snapshot-warmup."""

import json
import re
from typing import Any

from ray_ckpt.errors import ConfigError
from ray_ckpt.workloads.server import json_lines

# Where it is written, its path and its body.
Request = tuple[str, str, dict[str, Any]]

_PATHS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
}


def read(path: str, more_paths: dict[str, str] | None = None) -> list[Request]:
    """`more_paths` has the server's own endpoints, by a key that their requests have."""
    paths = _PATHS | (more_paths or {})
    return [_request(where, value, paths) for where, value in json_lines.read(path)]


def _request(where: str, value: Any, paths: dict[str, str]) -> Request:
    if not isinstance(value, dict):
        raise ConfigError(f"{where}: a request is a JSON object, not {json.dumps(value)[:40]}.")
    if "url" in value or "body" in value:
        url, body = value.get("url"), value.get("body")
        if not (isinstance(url, str) and re.fullmatch("/[!-~]*", url) and isinstance(body, dict)):
            raise ConfigError(
                f'{where}: "url" must be a path such as "/v1/completions", and "body" an object.'
            )
        return where, url, body
    for key, url in paths.items():
        if value.get(key) is not None:
            return where, url, value
    raise ConfigError(
        f"{where}: cannot tell which endpoint this is for. Give it one of the keys "
        f'{", ".join(paths)}, or write {{"url": "/path", "body": {{...}}}}.'
    )
