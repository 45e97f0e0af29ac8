"""Lets web pages call the gateway, if the models file allows their origin."""

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.access import Headers, is_same_origin
from ray_ckpt.gateway.responses import ApiError, Message, RawHeaders

_CACHE_SECONDS = 600


def is_preflight(method: str, headers: Headers) -> bool:
    """Whether a browser asks if it may send a request. It sends no API key with that question."""
    return method == "OPTIONS" and b"access-control-request-method" in headers


def answer_preflight(headers: Headers, allowed: tuple[str, ...]) -> list[Message]:
    if not _is_allowed(headers, allowed):
        raise _not_allowed()
    answer = [
        (b"access-control-allow-methods", headers[b"access-control-request-method"]),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"%d" % _CACHE_SECONDS),
    ]
    return [responses.start(204, answer), responses.chunk(b"", more=False)]


def check_websocket(headers: Headers, allowed: tuple[str, ...]) -> None:
    """A browser lets any page open a WebSocket, and leaves it to the server to refuse."""
    if not (is_same_origin(headers) or _is_allowed(headers, allowed)):
        raise _not_allowed()


def response_headers(headers: Headers, allowed: tuple[str, ...]) -> RawHeaders:
    """The headers to add to the response to a request that has these `headers`."""
    if not _is_allowed(headers, allowed):
        return [(b"vary", b"origin")] if allowed else []
    return [
        (b"vary", b"origin"),
        (b"access-control-allow-origin", headers[b"origin"]),
        (b"access-control-expose-headers", b"*"),
    ]


def without_servers_own(headers: RawHeaders) -> RawHeaders:
    """vLLM and SGLang allow every origin, but behind the gateway only the file decides."""
    return [header for header in headers if not header[0].startswith(b"access-control-")]


def _is_allowed(headers: Headers, allowed: tuple[str, ...]) -> bool:
    origin = headers.get(b"origin")
    return origin is not None and ("*" in allowed or origin.decode("latin-1") in allowed)


def _not_allowed() -> ApiError:
    message = "This page's origin is not among the gateway's `allowed_origins`."
    return ApiError(403, "origin_not_allowed", message)
