"""Writes the name that the client asked for into a response, in place of the server's own name."""

import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ray_ckpt.gateway import json_fields, responses
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.responses import Message

_LINE_TYPES = (b"text/event-stream", b"application/x-ndjson")
_MOST_KEPT_BYTES = 64 << 20  # a larger document or line passes unchanged


class Renamer:
    """Stands between the server's response and `send`."""

    def __init__(self, send: Send, own_names: frozenset[str], asked: str) -> None:
        self._send = send
        self._own_names = own_names
        self._asked = asked
        self._start: Message | None = None  # kept until the new length of a document is known
        self._kept = bytearray()
        self._pass_body = send

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            return await self._pass_body(message)
        headers = dict(message["headers"])
        kind = headers.get(b"content-type", b"").lower()
        is_lines = kind.startswith(_LINE_TYPES)
        if b"content-encoding" in headers or not (is_lines or b"json" in kind):
            return await self._send(message)
        # A stream declares no length, whatever its type is called.
        if is_lines or b"content-length" not in headers:
            self._pass_body = self._pass_lines if is_lines else self._pass_unmeasured
            self._rename_in_lines = _line_renamer(self._own_names, self._asked)
            return await self._send(_with_length(message, None))
        if int(headers[b"content-length"]) > _MOST_KEPT_BYTES:
            return await self._send(message)
        self._start = message
        self._pass_body = self._pass_document

    async def _pass_document(self, message: Message) -> None:
        self._kept += message["body"]
        if not message["more_body"]:
            assert self._start is not None
            body = self._renamed_document(bytes(self._kept))
            # The response to HEAD declares a length, and has no body.
            await self._send(_with_length(self._start, len(body)) if body else self._start)
            await self._send(responses.chunk(body, more=False))

    async def _pass_unmeasured(self, message: Message) -> None:
        """Each line is taken for a document of its own, as Ollama and vLLM stream them."""
        self._rename_in_lines = lambda data: b"\n".join(
            map(self._renamed_document, data.split(b"\n"))
        )
        await self._pass_lines(message)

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
        await self._send(responses.chunk(self._rename_in_lines(data), more))

    def _renamed_document(self, body: bytes) -> bytes:
        """Only the top level is changed. A deeper `model` may be part of what was generated."""
        with suppress(ValueError, RecursionError):
            if json_fields.model_of(body) in self._own_names:
                return json_fields.with_model(body, self._asked)
        return body


def _with_length(start: Message, length: int | None) -> Message:
    headers = [header for header in start["headers"] if header[0] != b"content-length"]
    if length is not None:
        headers.append((b"content-length", b"%d" % length))
    return {**start, "headers": headers}


@functools.lru_cache(maxsize=1024)
def _line_renamer(own_names: frozenset[str], asked: str) -> Callable[[bytes], bytes]:
    """Generated text cannot match the pattern, because its quotes are escaped in an event."""
    spellings = {
        json.dumps(name, ensure_ascii=is_ascii).encode()
        for name in own_names
        for is_ascii in (True, False)
    }
    pattern = re.compile(rb'"model": ?(?:%b)' % b"|".join(map(re.escape, spellings)))
    field = b'"model":' + msgspec.json.encode(asked)
    return functools.partial(pattern.sub, field.replace(b"\\", b"\\\\"))
