"""An HTTP client that passes requests on to a server unchanged."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import aiohttp

# They describe one connection, or the proxy writes its own.
NOT_FORWARDED = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "expect"}
NOT_FORWARDED |= {"date", "server"}
# Ours must expire before the server's, or a request meets a connection that is being closed.
KEEPALIVE_SECONDS = 0.5


def session(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


def response_headers(answer: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    headers = [(name.lower(), value) for name, value in answer.raw_headers]
    return [item for item in headers if item[0].decode("latin-1") not in NOT_FORWARDED]


def path_of(scope: Mapping[str, Any]) -> str:
    """An ASGI request's path as the client spelt it, less the route prefix."""
    path: str = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope["path"])
    prefix = scope.get("root_path", "").rstrip("/")
    if prefix and scope["path"].startswith(prefix):
        path = "/" + "/".join(path.split("/")[1 + prefix.count("/") :])
    return path
