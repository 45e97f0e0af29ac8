"""The main function of `ray-ckpt serve`: the socket, the HTTP server and signals."""

import asyncio
import logging
import signal
import socket

import uvicorn
import uvloop

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.app import App
from ray_ckpt.gateway.models import Models
from ray_ckpt.gateway.operations import NOT_RELOADED
from ray_ckpt.gateway.proxy.client_side import STALL_SECONDS
from ray_ckpt.node import libc, limits
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.progress import Progress, log_to

log = logging.getLogger("ray_ckpt")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEPALIVE_SECONDS = 75


def main(path: str, host: str, port: int, allow_unauthenticated: bool) -> None:
    log_to(Progress("ray-ckpt"))
    first = config.read(path)
    sockets = listen.bind(host, port)
    access = Access(allows_unauthenticated=allow_unauthenticated).with_keys_from_environment()
    access.check_addresses([sock.getsockname()[0] for sock in sockets], "--allow-unauthenticated")
    limits.allow_files(1 << 20)
    uvloop.run(_serve(first, access, sockets))


async def _serve(first: config.Config, access: Access, sockets: list[socket.socket]) -> None:
    models = Models(first, is_guarded=access.has_key)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, models)
    settings = uvicorn.Config(
        App(models, access),
        interface="asgi3",
        http="httptools",
        ws="websockets-sansio",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again after draining, which must not kill us before we clean up.
    for number in _STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    for sock in sockets:
        _listen(sock)
        _announce(sock, first)
    try:
        await server.serve(sockets)
    finally:
        # From here on, another signal ends the gateway without waiting for snapshots to upload.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        await models.close()


def _listen(sock: socket.socket) -> None:
    """Listens with options that make the kernel drop a client that is gone or does not read."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, STALL_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, libc.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    sock.listen(4096)


def _announce(sock: socket.socket, first: config.Config) -> None:
    address, port = sock.getsockname()[:2]
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    log.info("Serving %s on %s", ", ".join(first.servers), url)


def _reload(models: Models) -> None:
    try:
        models.read_again()
    except ConfigError as error:
        log.error("%s %s", NOT_RELOADED, error)
