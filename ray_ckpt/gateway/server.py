"""The main function of `ray-ckpt serve`: the socket, the HTTP server, TLS and signals."""

import asyncio
import logging
import signal
import socket
import ssl
from typing import NamedTuple

import uvicorn
import uvloop

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import access_log, config
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.app import App
from ray_ckpt.gateway.http_protocol import protocol_for
from ray_ckpt.gateway.models import Models
from ray_ckpt.gateway.operations import NOT_RELOADED
from ray_ckpt.node import limits
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.progress import Progress, log_to

log = logging.getLogger("ray_ckpt")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEPALIVE_SECONDS = 75
_BACKLOG = 4096


class TlsFiles(NamedTuple):
    certificate: str
    key: str | None  # None if the certificate's file has the key too

    def read(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            files = " and ".join(filter(None, self))
            raise ConfigError(
                f"Cannot use {files} for TLS: {error.strerror}.",
                fix="Give a certificate chain and its private key as PEM, with no password.",
            ) from None
        return context


class _Tls:
    """A context whose certificate can be replaced, without harm if the new files are wrong."""

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self.context = self._latest = files.read()
        self.context.sni_callback = self._use_latest

    def reload(self) -> None:
        self._latest = self._files.read()

    def _use_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._latest


def main(
    path: str, host: str, port: int, allow_unauthenticated: bool, tls_files: TlsFiles | None
) -> None:
    log_to(Progress("ray-ckpt"))
    first = config.read(path)
    if first.serving.access_log:
        access_log.check_path(first.serving.access_log)
    tls = _Tls(tls_files) if tls_files else None
    sockets = listen.bind(host, port)
    access = Access(allows_unauthenticated=allow_unauthenticated).with_keys_from_environment()
    hosts = [sock.getsockname()[0] for sock in sockets]
    access.check_addresses(hosts, "--allow-unauthenticated", first.keys)
    limits.allow_files(1 << 20)
    uvloop.run(_serve(first, access, sockets, tls))


async def _serve(
    first: config.Config, access: Access, sockets: list[socket.socket], tls: _Tls | None
) -> None:
    models = Models(first, access.has_key)
    reloads: set[asyncio.Task[None]] = set()

    def begin_reload() -> None:
        task = asyncio.create_task(_reload(models, tls))
        reloads.add(task)
        task.add_done_callback(reloads.discard)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, begin_reload)
    settings = uvicorn.Config(
        App(models, access),
        interface="asgi3",
        http=protocol_for(lambda: models.config.serving),
        ws="websockets-sansio",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
        backlog=_BACKLOG,
    )
    settings.load()
    settings.ssl = tls.context if tls else None
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again after draining, which must not kill us before we clean up.
    for number in _STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    for sock in sockets:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.listen(_BACKLOG)
        _announce(sock, first, "https" if tls else "http")
    try:
        await server.serve(sockets)
    finally:
        # From here on, another signal ends the gateway without waiting for snapshots to upload.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        await models.close()


def _announce(sock: socket.socket, first: config.Config, scheme: str) -> None:
    address, port = sock.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    log.info("Serving %s on %s://%s:%d", ", ".join(first.servers), scheme, host, port)


async def _reload(models: Models, tls: _Tls | None) -> None:
    try:
        if tls:
            tls.reload()
    except ConfigError as error:
        log.error("The previous certificate stays in use. %s", error)
    try:
        await models.reload()
    except ConfigError as error:
        log.error("%s %s", NOT_RELOADED, error)
