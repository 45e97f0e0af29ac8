"""Calls a running gateway, for the commands that watch and steer it."""

import http.client
from contextlib import closing, suppress
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.gateway.access import read_key
from ray_ckpt.gateway.keys import ADMIN_VARIABLE, CLIENT_VARIABLE

T = TypeVar("T")

_CONNECT_SECONDS = 30
_KINDS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class _Error(msgspec.Struct):
    message: str
    code: str


class _Refusal(msgspec.Struct):
    error: _Error


class GatewayClient:
    """It uses no proxy and follows no redirect, so the API key goes only to the given URL."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            kind = _KINDS[parts.scheme]
            self._connection = kind(parts.hostname or " ", parts.port, timeout=_CONNECT_SECONDS)
        except (KeyError, ValueError, http.client.InvalidURL):
            raise ConfigError("Give the gateway's URL, such as http://127.0.0.1:8000.") from None
        self._prefix = parts.path.rstrip("/")
        for route in ("/v1", "/status", "/ui"):
            self._prefix = self._prefix.removesuffix(route)
        self._where = f"{self._connection.host}:{self._connection.port}"

    def call(self, method: str, path: str, result: type[T]) -> T:
        """A POST has no time limit here, since a start may be long. The gateway has its own."""
        key = read_key(ADMIN_VARIABLE) or read_key(CLIENT_VARIABLE)
        headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        try:
            with closing(self._connection) as connection:
                connection.request(method, self._prefix + path, headers=headers)
                if method == "POST":
                    connection.sock.settimeout(None)
                response = connection.getresponse()
                body = response.read()
            if response.status == 200:
                return msgspec.json.decode(body, type=result)
        except OSError as error:
            reason = error.strerror or error
            raise CheckpointError(f"Cannot reach {self._where}: {reason}.") from None
        except (ValueError, http.client.HTTPException):
            raise self._not_a_gateway() from None
        raise self._error_of(response.status, body)

    def _error_of(self, status: int, body: bytes) -> CheckpointError:
        if status == 401:
            fix = f"Set {ADMIN_VARIABLE} or {CLIENT_VARIABLE} to one of its keys."
            return CheckpointError(f"{self._where} wants a key.", fix=fix)
        with suppress(ValueError):
            error = msgspec.json.decode(body, type=_Refusal).error
            if error.code != "unknown_url":
                kind = ConfigError if status == 404 else CheckpointError
                return kind(error.message)
        return self._not_a_gateway()

    def _not_a_gateway(self) -> CheckpointError:
        where = self._where + self._prefix
        return CheckpointError(f"What answers at {where} is not `ray-ckpt serve`.")
