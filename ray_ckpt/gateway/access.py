"""Decides who may use the gateway and who may administer it. It keeps only digests of API keys."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Iterable, Mapping
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway.responses import ApiError

CLIENT_VARIABLE = "RAY_CKPT_API_KEY"
ADMIN_VARIABLE = "RAY_CKPT_ADMIN_KEY"

# A "stranger" lacks the API key that the gateway requires. A "client" may run inference.
# A "local" caller is a program on this machine, when the gateway is on loopback with no API keys.
# It may use every route, as it could on the plain server, but is not shown the servers' output.
Role = Literal["stranger", "client", "local", "admin"]
Headers = Mapping[bytes, bytes]

# A browser or a proxy on this machine sends one of these headers when it acts for someone else.
_RELAYED = (b"origin", b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via")


class Caller(msgspec.Struct, frozen=True):
    """Whoever has sent a request."""

    role: Role
    models: frozenset[str] | None = None  # the models that the caller may use, or None for all

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Access(msgspec.Struct, frozen=True):
    client_digest: bytes | None = None
    admin_digest: bytes | None = None
    allows_unauthenticated: bool = False  # whether a public address may do without an API key

    def __post_init__(self) -> None:
        if self.admin_digest and self.admin_digest == self.client_digest:
            raise ConfigError(
                f"{ADMIN_VARIABLE} is the same as {CLIENT_VARIABLE}, so every client could change "
                "the servers.",
                fix="Give the administrator another key.",
            )

    def with_keys_from_environment(self) -> "Access":
        """Returns a copy in which API keys that are not set yet are read from the environment."""
        return Access(
            self.client_digest or _digest(read_key(CLIENT_VARIABLE)),
            self.admin_digest or _digest(read_key(ADMIN_VARIABLE)),
            self.allows_unauthenticated,
        )

    @property
    def has_key(self) -> bool:
        return bool(self.client_digest or self.admin_digest)

    def check_addresses(self, hosts: Iterable[str], option: str) -> None:
        """Refuses to serve a public address without an API key, unless the user has asked for that.

        `option` is the flag or argument with which the user can ask. The error names it.
        """
        if self.client_digest or self.allows_unauthenticated:
            return
        for host in hosts:
            if not _is_loopback(host):
                raise ConfigError(
                    f"The gateway would listen on {host} without a key, so whoever reaches that "
                    f"address could use every model.",
                    fix=f"Set {CLIENT_VARIABLE}, or give {option} if it is meant to be open.",
                )

    def role_of(self, headers: Headers) -> Role:
        if self.admin_digest and _offers(self.admin_digest, headers):
            return "admin"
        if self.client_digest:
            return "client" if _offers(self.client_digest, headers) else "stranger"
        if self.admin_digest or self.allows_unauthenticated or _is_relayed(headers):
            return "client"
        return "local"


def require_admin(role: Role, why: str) -> None:
    if role not in ("admin", "local"):
        message = f"{why} The administrator sends the gateway's {ADMIN_VARIABLE} as a bearer token."
        raise ApiError(403, "admin_key_required", message)


def read_key(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _digest(key: str) -> bytes | None:
    return hashlib.sha256(os.fsencode(key)).digest() if key else None


def _offers(expected: bytes, headers: Headers) -> bool:
    """Whether the request has the API key, as OpenAI's bearer token or Anthropic's x-api-key."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return any(hmac.compare_digest(hashlib.sha256(it.strip()).digest(), expected) for it in offered)


def _is_relayed(headers: Headers) -> bool:
    """Whether a browser or a proxy may have sent the request for someone on another machine."""
    if any(name in headers for name in _RELAYED):
        return True
    # When a web page loads an image or a script, the browser sends no Origin, but it sends this.
    if headers.get(b"sec-fetch-site", b"none") != b"none":
        return True
    try:
        host = urlsplit("//" + headers.get(b"host", b"").decode("latin-1")).hostname
    except ValueError:
        return True
    return not _is_loopback(host or "")


def _is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
