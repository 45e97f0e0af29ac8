"""Decides who may use the gateway and who may administer it. It keeps only hashes of API keys."""

import ipaddress
import os
from collections.abc import Iterable, Mapping
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway.keys import ADMIN_VARIABLE, CLIENT_VARIABLE, ApiKey, hash_of
from ray_ckpt.gateway.proxy.request import Scope
from ray_ckpt.gateway.responses import ApiError

# A "stranger" lacks the API key that the gateway requires. A "client" may run inference.
# A "local" caller is a program on this machine, when the gateway is on loopback with no API keys.
# It may use every route, as it could on the plain server. It is shown the servers' output only if
# it runs as the gateway's own user.
Role = Literal["stranger", "client", "local", "admin"]
Headers = Mapping[bytes, bytes]

# A web page cannot set a WebSocket's headers. So OpenAI's clients offer the key as a subprotocol.
KEY_SUBPROTOCOL = "openai-insecure-api-key."
# A proxy on this machine sends one of these headers when it acts for someone else.
_PROXIED = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via")


class Caller(msgspec.Struct, frozen=True):
    """Whoever has sent a request."""

    role: Role
    models: frozenset[str] | None = None  # the models that the caller may use, or None for all
    name: str | None = None  # of its API key, or of the variable that has that key
    max_requests: int | None = None
    is_own_user: bool = False  # whether a local caller runs as the same user as the gateway

    @property
    def may_administer(self) -> bool:
        return self.role in ("admin", "local")

    @property
    def sees_output(self) -> bool:
        return self.role == "admin" or self.is_own_user

    @property
    def sees_all_keys(self) -> bool:
        """A colleague's named key is shown only its own counts in /metrics."""
        return self.may_administer or self.name in (None, CLIENT_VARIABLE)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Access(msgspec.Struct, frozen=True):
    """What the gateway was started with. The keys of the models file come on top of it."""

    client_digest: str | None = None
    admin_digest: str | None = None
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

    def check_addresses(
        self, hosts: Iterable[str], option: str, keys: Mapping[str, ApiKey] | None = None
    ) -> None:
        """Refuses to serve a public address without an API key, unless the user has asked for that.

        `option` is the flag or argument with which the user can ask. The error names it.
        """
        if self.client_digest or keys is not None or self.allows_unauthenticated:
            return
        for host in hosts:
            if not _is_loopback(host):
                raise ConfigError(
                    f"The gateway would listen on {host} without a key, so whoever reaches that "
                    f"address could use every model.",
                    fix=f"Set {CLIENT_VARIABLE}, or give {option} if it is meant to be open. "
                    "`keys` in the models file will do too.",
                )


class Callers:
    """Recognises callers by the API keys of the environment and of one version of the file."""

    def __init__(self, access: Access, keys: Mapping[str, ApiKey] | None) -> None:
        self.has_key = access.has_key or keys is not None
        self._requires_key = bool(access.client_digest) or keys is not None
        self._trusts_this_machine = not (self.has_key or access.allows_unauthenticated)
        self._by_hash = {
            access.client_digest: Caller("client", name=CLIENT_VARIABLE),
            access.admin_digest: Caller("admin", name=ADMIN_VARIABLE),
        }
        for name, key in (keys or {}).items():  # a key that is in both places has the file's limits
            models = None if key.models is None else frozenset(key.models)
            role: Role = "admin" if key.admin else "client"
            self._by_hash[key.sha256] = Caller(role, models, name, key.max_requests)

    def identify(self, headers: Headers, subprotocols: Iterable[str]) -> Caller:
        # The time of this lookup depends on the hash, which says nothing of how to reach it.
        found = (self._by_hash.get(hash_of(key)) for key in _offered(headers, subprotocols))
        if known := [caller for caller in found if caller]:
            return max(known, key=lambda caller: caller.role == "admin")
        if self._requires_key:
            return Caller("stranger", frozenset())
        is_local = self._trusts_this_machine and _is_from_this_machine(headers)
        return Caller("local" if is_local and not _is_from_a_page(headers) else "client")

    def as_operator(self, caller: Caller, headers: Headers, scope: Scope) -> Caller:
        """The caller of an operating route, for which our own page counts as a local program."""
        if not (self._trusts_this_machine and _is_from_this_machine(headers)):
            return caller
        if _is_from_a_page(headers) and not _is_from_our_page(headers):
            return caller
        return Caller("local", is_own_user=_user_of_client(scope) == os.geteuid())


def unauthenticated() -> ApiError:
    message = (
        f"Send an API key as a bearer token: one of the gateway's `keys`, or its {CLIENT_VARIABLE}."
    )
    return ApiError(401, "invalid_api_key", message, [(b"www-authenticate", b"Bearer")])


def require_admin(caller: Caller, why: str) -> None:
    if not caller.may_administer:
        message = f"{why} That is the gateway's {ADMIN_VARIABLE}, or a key with `admin: true`."
        raise ApiError(403, "admin_key_required", message)


def read_key(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def is_same_origin(headers: Headers) -> bool:
    """Whether the request names no origin, or the gateway's own."""
    origin = headers.get(b"origin")
    return origin is None or origin.partition(b"://")[2] == headers.get(b"host")


def _digest(key: str) -> str | None:
    return hash_of(os.fsencode(key)) if key else None


def _offered(headers: Headers, subprotocols: Iterable[str]) -> list[bytes]:
    """The keys in OpenAI's bearer token, in Anthropic's x-api-key and in a subprotocol."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    protocol = next((it for it in subprotocols if it.startswith(KEY_SUBPROTOCOL)), "")
    keys.append(protocol.removeprefix(KEY_SUBPROTOCOL).encode(errors="replace"))
    return list(filter(None, map(bytes.strip, keys)))


def _is_from_this_machine(headers: Headers) -> bool:
    """False if a proxy sent the request, or if a foreign name was made to resolve to loopback."""
    if any(name in headers for name in _PROXIED):
        return False
    try:
        host = urlsplit("//" + headers.get(b"host", b"").decode("latin-1")).hostname
    except ValueError:
        return False
    return _is_loopback(host or "")


def _is_from_a_page(headers: Headers) -> bool:
    # When a web page loads an image or a script, the browser sends no Origin, but it sends this.
    return b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none"


def _is_from_our_page(headers: Headers) -> bool:
    is_marked = b"x-ray-ckpt-page" in headers and headers.get(b"sec-fetch-site") == b"same-origin"
    return is_marked and is_same_origin(headers)


def _user_of_client(scope: Scope) -> int | None:
    """Who owns the other end of a TCP connection within this machine."""
    if not (scope.get("client") and scope.get("server")):
        return None
    try:
        ends = [_as_in_proc(*scope[end][:2]) for end in ("client", "server")]
        with open("/proc/net/tcp6" if ":" in scope["client"][0] else "/proc/net/tcp") as table:
            # A socket that was closed has no inode any more, and is listed as root's.
            rows = (row for row in map(str.split, table) if row[1:3] == ends and row[9] != "0")
            return next((int(row[7]) for row in rows), None)
    except (OSError, ValueError, TypeError):
        return None


def _as_in_proc(host: str, port: int) -> str:
    words = memoryview(ipaddress.ip_address(host).packed).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def _is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
