"""Makes a server's new requests wait while it sleeps, except those that monitor it."""

from typing import Any

from ray_ckpt.workloads.server.inside.gate import Gate

# The pauser answers these itself, because SGLang generates a token for a health check.
_HEALTH_CHECKS = ("/health", "/health_generate", "/ping")
# Both servers answer these from the HTTP server's own memory.
_NEED_NO_GPU = ("/metrics", "/version", "/v1/models")


class RequestPauser:
    """ASGI middleware around the whole application. Use it only on the server's event loop."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.gate = Gate()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if not self.gate.is_open and scope.get("method") in ("GET", "HEAD"):
            path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
            if path in _HEALTH_CHECKS:
                return await _answer_healthy(send)
            if path in _NEED_NO_GPU:
                await self.app(scope, receive, send)
                return
        entry = await self.gate.enter()

        async def send_and_note_end(message: Any) -> None:
            """A request ends with its response. SGLang's call goes on for 2 s after a stream."""
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self.gate.leave(entry)

        try:
            await self.app(scope, receive, send_and_note_end)
        finally:
            self.gate.leave(entry)


async def _answer_healthy(send: Any) -> None:
    headers = [(b"content-length", b"0")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body"})
