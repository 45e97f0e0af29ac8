"""Serves the files of the gateway's web page. They hold no data, so they need no API key.

The page names every file and route by a relative URL, so it works below any prefix.
"""

import functools
from pathlib import Path

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.responses import ApiError, Message

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    b"default-src 'none'",
    b"script-src 'self'",
    b"style-src 'self'",
    b"img-src 'self'",
    b"connect-src 'self'",
    b"base-uri 'none'",
    b"form-action 'none'",
    b"frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    b"require-trusted-types-for 'script'",
    b"trusted-types 'none'",
)
_HEADERS = [
    (b"content-security-policy", b"; ".join(_POLICY)),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
    # A server's own pages, below /models/NAME/, have the same origin as this one. This keeps them
    # from opening it in a window that they can read.
    (b"cross-origin-opener-policy", b"noopener-allow-popups"),
]


def is_route(path: str) -> bool:
    return path == "/ui" or path.startswith("/ui/")


def respond(method: str, path: str) -> list[Message]:
    responses.require_method("GET", method)
    if path == "/ui/":
        return responses.whole(b"", "text/plain", 308, [(b"location", b"../ui")])
    if path not in _files():
        raise ApiError(404, "unknown_url", "There is no such file. The page is at /ui.")
    content, kind = _files()[path]
    return responses.whole(content, kind, headers=_HEADERS)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Returns each file's content and type by its route, so no request names a path on the disk."""
    files = {
        f"/ui/{file.name}": (file.read_bytes(), _TYPES[file.suffix])
        for file in Path(__file__).parent.iterdir()
        if file.suffix in _TYPES
    }
    files["/ui"] = files.pop("/ui/index.html")
    return files
