"""The gateway's own responses, as ASGI messages. Errors have OpenAI's shape."""

import math
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.pool.errors import Blocked, ChangesLost, QueueFull, Unavailable, UnknownModel

Message = dict[str, Any]
RawHeaders = list[tuple[bytes, bytes]]

# Under this key, the first message of a server's response has the seconds of its wait and wake.
TIMING = "ray_ckpt.timing"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. Its message is sent as it is."""

    def __init__(self, status: int, code: str, message: str, headers: RawHeaders | None = None):
        super().__init__(status, code, message, headers)
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers or []

    @classmethod
    def of(cls, error: CheckpointError, model: str, is_for_admin: bool) -> "ApiError":
        """Only the administrator is told why a model failed, since that may quote its output."""
        if isinstance(error, UnknownModel):
            return cls(404, "model_not_found", str(error))
        if isinstance(error, ChangesLost):
            fix = (
                f"To serve it as the models file describes it, send POST /admin/restart/{model} "
                "with the administrator's key. Then make the change again."
            )
            return cls(503, error.cause, f"{error} {fix}")
        seconds = max(1, math.ceil(error.retry_after)) if isinstance(error, Unavailable) else 1
        retry = [(b"retry-after", b"%d" % seconds)]
        if isinstance(error, QueueFull):
            return cls(429, "queue_full", str(error), retry)
        if isinstance(error, Blocked):
            return cls(503, error.cause, str(error), retry)
        public = f"The model {model} is not available. The gateway's log says why."
        return cls(503, error.cause, str(error) if is_for_admin else public, retry)

    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = kind if self.status < 500 else "server_error"
        param = "model" if self.code.startswith("model_") else None
        fields = {"message": self.message, "type": kind, "param": param, "code": self.code}
        return msgspec.json.encode({"type": "error", "error": fields})  # `type` is Anthropic's

    def messages(self) -> list[Message]:
        return whole(self.body(), status=self.status, headers=self.headers)


class ModelsChanged(ApiError):
    """The request's model was looked up in another version of the models file than the pool has.

    No server has seen the request, so the model can be looked up again.
    """


def models_changed() -> ModelsChanged:
    message = "The models file is being changed. Try again."
    return ModelsChanged(503, "models_changed", message, [(b"retry-after", b"1")])


class NotAwake(ApiError):
    """A request that only monitors a model has not been sent, since it would wake the model."""


def not_awake() -> NotAwake:
    return NotAwake(503, "not_awake", "The model is not awake, and this request does not wake it.")


def require_method(allowed: str, method: str) -> None:
    methods = ["GET", "HEAD"] if allowed == "GET" else [allowed]
    if method not in methods:
        headers = [(b"allow", ", ".join(methods).encode())]
        raise ApiError(405, "method_not_allowed", f"Use {allowed}.", headers)


def is_event_stream(start: Message) -> bool:
    """Whether a response is a stream of server-sent events, and has declared no length."""
    headers = dict(start.get("headers", ()))
    is_events: bool = headers.get(b"content-type", b"").startswith(b"text/event-stream")
    return is_events and b"content-length" not in headers


def start(status: int, headers: RawHeaders) -> Message:
    return {"type": "http.response.start", "status": status, "headers": headers}


def chunk(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


def whole(
    body: bytes,
    kind: str = "application/json",
    status: int = 200,
    headers: RawHeaders | None = None,
) -> list[Message]:
    own = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
    return [start(status, own + (headers or [])), chunk(body, more=False)]


def json(value: object) -> list[Message]:
    return whole(msgspec.json.encode(value))
