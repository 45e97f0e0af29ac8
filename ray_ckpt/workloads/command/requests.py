"""The user's own HTTP requests, which warm a command up and serve as its canary."""

import json
import re
from contextlib import closing
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.workloads.command.spec import is_url_path
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.server import json_lines

_SECONDS = 1500  # the first request may compile the model
_TOKEN = r"[\w!#$%&'*+.^`|~-]+"


class NotHttp(OSError):
    """The answer is in another protocol."""


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    method: str | None = None
    headers: dict[str, str] = {}
    body: Any = None  # text is sent as it is, and anything else as JSON
    canary: bool | str = False  # what to compare: the whole answer, or a field such as "a.0.b"
    custom_id: str = ""  # names it in errors. OpenAI's batch files have this field


def read(path: str) -> list[Request]:
    return [_parse(where, value) for where, value in json_lines.read(path)]


def describe(requests: list[Request]) -> bytes:
    """What they send and compare, however the file is laid out."""
    return repr([msgspec.structs.replace(it, custom_id="") for it in requests]).encode()


def run(upstream: Upstream, request: Request) -> object:
    """Send it, and return the part of the answer that a canary compares."""
    try:
        status, body = send(upstream, request, _SECONDS)
    except OSError as error:
        why = error.strerror or error
        raise CheckpointError(
            f"did not answer the request in {request.custom_id}: {why}."
        ) from None
    if not 200 <= status < 300:
        said = " ".join(body[:300].decode(errors="replace").split())
        raise CheckpointError(
            f"answered {status} to the request in {request.custom_id} ({said}). Correct it."
        )
    return _field(body, request) if isinstance(request.canary, str) else body


def send(upstream: Upstream, request: Request, timeout: float) -> tuple[int, bytes]:
    import http.client

    headers, body = dict(request.headers), request.body
    if body is not None and not isinstance(body, str):
        body = json.dumps(body)
        if "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = "application/json"
    method = request.method or ("GET" if body is None else "POST")
    with closing(http.client.HTTPConnection(upstream.host, upstream.port)) as connection:
        connection.sock = upstream.connect(timeout)
        try:
            data = None if body is None else body.encode(errors="replace")
            connection.request(method, request.url, data, headers)
            with connection.getresponse() as response:
                return response.status, response.read()
        except http.client.RemoteDisconnected:
            raise
        except http.client.BadStatusLine:
            raise NotHttp("the answer is not HTTP") from None
        except http.client.HTTPException as error:
            raise OSError(f"the answer broke off ({type(error).__name__})") from None


def _parse(where: str, value: Any) -> Request:
    try:
        request = msgspec.convert(value, Request)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f'{where}: {error}. A request has a "url", and may have "method", "headers", "body" '
            'and "canary".'
        ) from None
    if not is_url_path(request.url):
        raise ConfigError(f'{where}: "url" must be a path such as "/v1/completions".')
    if not re.fullmatch("[A-Za-z]+", request.method or "GET"):
        raise ConfigError(f'{where}: "method" must be a word such as "POST".')
    for name, text in request.headers.items():
        if not (re.fullmatch(_TOKEN, name, re.ASCII) and re.fullmatch("[\t -~]*", text)):
            raise ConfigError(f"{where}: the header {name!r} must be one line of ASCII.")
    if request.canary == "":
        raise ConfigError(f'{where}: "canary" must be true, or a field such as "choices.0.text".')
    method = request.method and request.method.upper()
    return msgspec.structs.replace(request, method=method, custom_id=where)


def _field(body: bytes, request: Request) -> object:
    try:
        value = json.loads(body)
        for part in str(request.canary).split("."):
            value = value[int(part) if isinstance(value, list) else part]
    except (ValueError, LookupError, TypeError):
        raise CheckpointError(
            f"answered the request in {request.custom_id} without the JSON field "
            f'"{request.canary}". Name one that it has, or set "canary" to true.'
        ) from None
    return json.dumps(value, sort_keys=True)
