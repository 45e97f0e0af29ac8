"""Writes the name that the client asked for into a response, in place of the server's own name.

Only a response's own `model` is changed. A deeper one may be part of what was generated.
"""

import functools
import json
import re
from contextlib import suppress

import msgspec

from ray_ckpt.gateway import json_fields, responses
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.responses import Message

_MOST_KEPT_BYTES = 64 << 20  # a larger document or line passes unchanged
# Anthropic's events, and those of the Responses API, have the response in one of these fields.
_WRAPPING_FIELDS = ("message", "response")


class _Names:
    def __init__(self, own_names: frozenset[str], asked: str) -> None:
        self._own_names = own_names
        self._asked = asked
        spellings = {
            re.escape(json.dumps(name, ensure_ascii=is_ascii).encode())
            for name in own_names
            for is_ascii in (True, False)
        }
        field = rb'"model": ?(?:%b)' % b"|".join(spellings)
        self._anywhere = re.compile(field)
        self._before_any_nesting = re.compile(rb"^data: ?\{[^{\n]*?" + field, re.MULTILINE)
        self._replacement = (b'"model":' + msgspec.json.encode(asked)).replace(b"\\", b"\\\\")

    def in_document(self, body: bytes, also_inside: tuple[str, ...] = ()) -> bytes:
        with suppress(ValueError, RecursionError):
            return json_fields.renamed(body, self._own_names, self._asked, also_inside)
        return body

    def in_lines(self, data: bytes) -> bytes:
        return b"\n".join(map(self.in_document, data.split(b"\n")))

    def in_events(self, data: bytes) -> bytes:
        """Most events have the name near their start, and those need not be parsed."""
        renamed, count = self._anywhere.subn(self._replacement, data)
        if not count or count == len(self._before_any_nesting.findall(data)):
            return renamed
        return b"\n".join(map(self._in_event, data.split(b"\n")))

    def _in_event(self, line: bytes) -> bytes:
        if not (line.startswith(b"data:") and self._anywhere.search(line)):
            return line
        return b"data: " + self.in_document(line.removeprefix(b"data:").lstrip(), _WRAPPING_FIELDS)


_names_for = functools.lru_cache(maxsize=1024)(_Names)


class Renamer:
    """Stands between the server's response and `send`."""

    def __init__(self, send: Send, own_names: frozenset[str], asked: str) -> None:
        self._send = send
        self._names = _names_for(own_names, asked)
        self._start: Message | None = None  # kept until the new length of a document is known
        self._kept = bytearray()
        self._pass_body = send

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            return await self._pass_body(message)
        headers = dict(message["headers"])
        kind = headers.get(b"content-type", b"").lower()
        is_events = kind.startswith(b"text/event-stream")
        if b"content-encoding" in headers or not (is_events or b"json" in kind):
            return await self._send(message)
        # JSON that declares no length may be a stream, with one document on each line.
        if is_events or b"ndjson" in kind or b"content-length" not in headers:
            self._pass_body = self._pass_lines
            self._rename = self._names.in_events if is_events else self._names.in_lines
            return await self._send(_with_length(message, None))
        if int(headers[b"content-length"]) > _MOST_KEPT_BYTES:
            return await self._send(message)
        self._start = message
        self._pass_body = self._pass_document

    async def _pass_document(self, message: Message) -> None:
        self._kept += message["body"]
        if not message["more_body"]:
            assert self._start is not None
            body = self._names.in_document(bytes(self._kept))
            # The response to HEAD declares a length, and has no body.
            await self._send(_with_length(self._start, len(body)) if body else self._start)
            await self._send(responses.chunk(body, more=False))

    async def _pass_lines(self, message: Message) -> None:
        """A line that is not complete is kept, since the name may be cut in two."""
        data, more = message["body"], message["more_body"]
        if self._kept or not data.endswith(b"\n"):
            self._kept += data
            is_last = not more or len(self._kept) > _MOST_KEPT_BYTES
            rest = 0 if is_last else len(data) - data.rfind(b"\n") - 1
            if rest == len(data) and not is_last:
                return
            data = bytes(self._kept[: len(self._kept) - rest])
            del self._kept[: len(data)]
        await self._send(responses.chunk(self._rename(data), more))


def _with_length(start: Message, length: int | None) -> Message:
    headers = [header for header in start["headers"] if header[0] != b"content-length"]
    if length is not None:
        headers.append((b"content-length", b"%d" % length))
    return {**start, "headers": headers}
