"""One record of each request: a line of JSON in the access log, and the counts for /metrics.

A record has no part of a request's body or query, and so never a prompt.
"""

import logging
import os
import re
import sys
from datetime import UTC, datetime

import msgspec

from ray_ckpt.errors import ConfigError

log = logging.getLogger("ray_ckpt")

STANDARD_OUTPUT = "-"
CLIENT_LEFT = 499  # the status of a request whose client left before it had any, as in nginx
_LONGEST_PATH = 200
# The names of OpenAI and Anthropic, and Ollama's. In generated text, the quotes would be escaped.
_TOKEN_COUNT = re.compile(
    rb'"(?:(prompt_tokens|input_tokens|prompt_eval_count)|completion_tokens|output_tokens'
    rb'|eval_count)": ?(\d{1,12})[,}\s]'
)
_LONGEST_COUNT = 40  # in bytes


class Record(msgspec.Struct, kw_only=True):
    time: datetime  # when the request arrived
    key: str | None
    client: str | None  # its address
    method: str
    path: str
    model: str | None = None
    adapter: str | None = None
    status: int = CLIENT_LEFT
    error: str | None = None  # the code of the gateway's own error, which may come after a 200
    seconds: float = 0
    wait_seconds: float | None = None  # until the model was awake and took the request
    wake_seconds: float | None = None  # the part of that wait in which the model started or woke
    input_tokens: int | None = None
    output_tokens: int | None = None

    @classmethod
    def begin(cls, key: str | None, client: str | None, method: str, path: str) -> "Record":
        now = datetime.now(UTC)
        return cls(time=now, key=key, client=client, method=method, path=path[:_LONGEST_PATH])


class TokenCounter:
    """Finds the server's own counts of tokens in a response. A later count replaces an earlier."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._tail = b""

    def read(self, data: bytes) -> None:
        if self._tail:
            data = self._tail + data
        self._tail = b"" if data.endswith(b"\n") else data[-_LONGEST_COUNT:]
        if b'_tokens"' in data or b'eval_count"' in data:
            for is_input, count in _TOKEN_COUNT.findall(data):
                if is_input:
                    self._record.input_tokens = int(count)
                else:
                    self._record.output_tokens = int(count)


class AccessLog:
    def __init__(self) -> None:
        self._has_failed = False

    def write(self, path: str, record: Record) -> None:
        """Opens the file for each line, so that it can be rotated without telling the gateway."""
        line = msgspec.json.encode(record) + b"\n"
        try:
            if path == STANDARD_OUTPUT:
                print(line.decode(), end="", file=sys.stdout, flush=True)
            else:
                with open(path, "ab", buffering=0, opener=_open_privately) as file:
                    file.write(line)
            self._has_failed = False
        except OSError as error:  # a full disk must not stop the answers
            if not self._has_failed:
                log.error("Requests are missing from the access log %s: %s.", path, error.strerror)
            self._has_failed = True


def check_path(path: str) -> None:
    """Refuses a path that cannot be written."""
    existing = path if os.path.exists(path) else os.path.dirname(path) or "."
    if path == STANDARD_OUTPUT or (not os.path.isdir(path) and os.access(existing, os.W_OK)):
        return
    raise ConfigError(
        f"The access log {path} cannot be written.",
        fix="Name a file in a folder that exists, and that the gateway's user may write to.",
    )


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o640)
