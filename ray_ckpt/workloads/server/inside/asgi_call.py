"""Sends one request to an ASGI application in this process, without a socket."""

import asyncio
from typing import Any
from urllib.parse import unquote

from ray_ckpt.workloads.server.listen import LOOPBACK


async def request(
    app: Any, state: dict[str, Any], method: str, url: str, headers: dict[str, str], body: bytes
) -> tuple[int, bytes]:
    """Send the request, and return the status and the body of the answer.

    `state` is the dictionary that the application filled at start-up, through ASGI's lifespan
    protocol. A real HTTP server gives each request a copy of it too.
    """
    headers = {**headers, "Host": LOOPBACK, "Content-Length": str(len(body))}
    path, _, query = url.partition("?")
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "root_path": "",
        "path": unquote(path),
        "raw_path": path.encode(),
        "query_string": query.encode(),
        "headers": [(name.lower().encode(), value.encode()) for name, value in headers.items()],
        "client": (LOOPBACK, 0),
        "server": (LOOPBACK, 0),
        "state": dict(state),
    }
    unread = [{"type": "http.request", "body": body, "more_body": False}]
    finished = asyncio.Event()
    status = 0
    answer = bytearray()

    async def receive() -> dict[str, Any]:
        if unread:
            return unread.pop()
        # An application cancels a request whose client has left, so stay until it has answered.
        await finished.wait()
        return {"type": "http.disconnect"}

    async def send(message: dict[str, Any]) -> None:
        nonlocal status
        if message["type"] == "http.response.start":
            status = message["status"]
        elif message["type"] == "http.response.body":
            answer.extend(message.get("body", b""))
            if not message.get("more_body"):
                finished.set()

    try:
        await app(scope, receive, send)
    finally:
        finished.set()
    return status, bytes(answer)
