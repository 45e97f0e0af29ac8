"""The end of a command's output, for an error message."""

import re

# How much is kept of each stream.
_BYTES = 4096
_LINES = 20
_SECRET = re.compile(r"(?i)(?:key|token|secret|pass\w*)[= ]+['\"]?([^\s'\"]{4,})|://\S+?:(\S+)@")


class LastOutput:
    """Keeps stdout and stderr apart, so that much output on one cannot push out the other."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._ends = {1: b"", 2: b""}

    def add(self, stream: int, data: bytes) -> None:
        self._ends[stream] = (self._ends[stream] + data[-_BYTES:])[-_BYTES:]

    def show(self) -> str:
        lines = [line for end in self._ends.values() for line in self._lines(end)]
        return "\n  ".join([" Its last output:", *lines]) if lines else " It printed nothing."

    def _lines(self, data: bytes) -> list[str]:
        text = data.decode(errors="replace")
        # Hide the secrets among the arguments, which a program may print when it refuses them.
        for found in _SECRET.finditer(" ".join(self._argv)):
            text = text.replace(found[1] or found[2], "***")
        return [line for line in text.splitlines() if line.strip()][-_LINES:]
