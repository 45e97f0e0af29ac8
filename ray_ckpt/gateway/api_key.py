"""The key that guards the gateway. Only its digest is kept."""

import hashlib
import hmac
import os

VARIABLE = "RAY_CKPT_API_KEY"


def from_environment() -> str:
    return os.environ.get(VARIABLE, "").strip()


def digest(key: str) -> bytes | None:
    return hashlib.sha256(os.fsencode(key)).digest() if key else None


def accepts(expected: bytes, headers: dict[bytes, bytes]) -> bool:
    """OpenAI's clients send a bearer token, and Anthropic's send x-api-key."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return any(hmac.compare_digest(hashlib.sha256(it.strip()).digest(), expected) for it in offered)
