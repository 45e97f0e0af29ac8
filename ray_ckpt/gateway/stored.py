"""Remembers which model made each stored response, since a request for one names no model."""

import re
from collections import OrderedDict
from typing import NamedTuple
from urllib.parse import unquote

from ray_ckpt.gateway.access import Caller
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message

_MOST_RECORDS = 50_000
_COLLECTIONS = ("/v1/responses", "/v1/videos")
_ITEM_PATH = re.compile(r"/v1/(?:responses|videos)/([^/]+)(/cancel|/input_items|/content)?/?")
# The output of a response has ids of its own, and may come before the response's id.
_ID = re.compile(rb'"id": ?"(?!msg_|rs_|fc_|call_)([\w.:-]{1,128})"')


class _Record(NamedTuple):
    asked: str  # the name of the model or adapter, as the request gave it
    key_name: str | None


class StoredResponses:
    def __init__(self) -> None:
        self._records: OrderedDict[str, _Record] = OrderedDict()

    def noting(self, request: Request, asked: str, caller: Caller, send: Send) -> Send:
        """Returns a `send` that takes note of the id, if the request creates something stored."""
        if request.method != "POST" or request.path.rstrip("/") not in _COLLECTIONS:
            return send
        tail: bytes | None = b""  # the end of the previous part, or None once the id was found

        async def note_and_send(message: Message) -> None:
            nonlocal tail
            if tail is not None and "body" in message:
                text = tail + message["body"]
                tail = text[-200:]
                if found := _ID.search(text):
                    tail = None
                    self._add(found[1].decode(), _Record(asked, caller.name))
            await send(message)

        return note_and_send

    def model_for(self, request: Request, caller: Caller) -> str | None:
        """The model that has what the request's path names, or None if that is not known.

        What one API key has made is not shown to another.
        """
        record = self._records.get(id_in(request) or "")
        if record and record.key_name != caller.name and not caller.may_administer:
            raise not_found()
        return record.asked if record else None

    def _add(self, id: str, record: _Record) -> None:
        self._records.setdefault(id, record)
        if len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)


def id_in(request: Request) -> str | None:
    """The id in a path such as /v1/responses/ID. A POST to /v1/responses/compact has none."""
    found = _ITEM_PATH.fullmatch(unquote(request.path))
    return found[1] if found and (found[2] or request.method != "POST") else None


def not_found() -> ApiError:
    message = (
        "The gateway knows nothing with this id. If it was made before the gateway last started, "
        "name its model: add ?model=NAME."
    )
    return ApiError(404, "not_found", message)
