"""The end of a command's output, for an error message."""

import re

_BYTES, _LINES = 4096, 20
_SECRET = re.compile(r"(?i)(?:key|token|secret|pass\w*)[= ]+['\"]?([^\s'\"]{4,})|://\S+?:(\S+)@")


class LastOutput:
    def __init__(self, argv: list[str]) -> None:
        self._argv, self._data = argv, b""

    def add(self, data: bytes) -> None:
        self._data = (self._data + data[-_BYTES:])[-_BYTES:]

    def show(self) -> str:
        text = self._data.decode(errors="replace")
        # A parser that refuses its arguments repeats them.
        for found in _SECRET.finditer(" ".join(self._argv)):
            text = text.replace(found[1] or found[2], "***")
        lines = [line for line in text.splitlines() if line.strip()][-_LINES:]
        return "\n  ".join([" Its last output:", *lines]) if lines else " It printed nothing."
