"""The HTTP process of a hooked server, and every use of uvicorn's internals.

Until it is activated, the server listens on a loopback port with a key that only this module knows.
"""

import asyncio
import http.client
import json
import logging
import queue
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, TypedDict, TypeVar

from ray_ckpt.errors import CheckpointError, ConfigError, NotCapturable
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.server import tls
from ray_ckpt.workloads.server.inside import asgi_call, credentials
from ray_ckpt.workloads.server.inside.gate import Gate
from ray_ckpt.workloads.server.inside.traffic import Request
from ray_ckpt.workloads.server.listen import LOOPBACK, adopt, free_port

T = TypeVar("T")

_WARMUP_TIMEOUT, _CANARY_TIMEOUT = 1800, 120


class Activation(TypedDict):
    """What belongs to one launch, and is kept out of the snapshot."""

    fields: dict[str, Any]
    url: str
    tls: dict[str, str]
    env: dict[str, str | None]
    flags: list[str]
    snapshot: dict[str, Any]


class Frontend(Protocol):
    """A server's module that the owner calls in this process, each function on a new thread."""

    def start(self, flags: list[str]) -> str | None:
        """Returns when the server is up, or with the reason why this version cannot be hooked."""

    def send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> tuple[int, bytes]:
        """Send one of the user's requests, and return the status and the body of the answer."""

    def warm_up(self) -> None:
        """Send the built-in requests, and leave the prefix cache empty."""

    def canary(self) -> str:
        """Leaves the prefix cache empty, so that the next one computes everything again too."""

    def activate(self, launch: Activation, fds: Fds) -> None:
        """Take on this launch's settings, and then its sockets."""

    def wait_until_disconnected(self) -> None: ...

    def close_gate(self, timeout: float | None) -> int:
        """Make new requests wait. Returns how many others have not finished in time."""

    def open_gate(self) -> None: ...


class HttpServer:
    uvicorn: Any
    key: str  # one that the server accepts now
    gate: Gate  # once it is activated

    def __init__(self, name: str, loggers: Iterable[str], ready_lines: tuple[str, ...]) -> None:
        """Scripts wait for `ready_lines` and then connect, so they are dropped until activation."""
        self._name, self._loggers, self._ready_lines = name, list(loggers), ready_lines
        self._obstacle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._flags: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        self._canary: Request | None = None

    def wait_for_flags(self, obstacle: str | None) -> list[str]:
        """On the main thread, once it has checked the hooks."""
        self._obstacle.put(obstacle)
        return self._flags.get()

    def start(self, flags: list[str]) -> str | None:
        """Let the main thread go on, unless it has met an obstacle."""
        if obstacle := self._obstacle.get():
            return obstacle
        # With any key at all, the server installs the middleware that will check the real ones.
        self._port, self.key = free_port(), secrets.token_hex(16)
        for name in self._loggers:
            logging.getLogger(name).addFilter(self._not_premature)
        ours = [f"--host={LOOPBACK}", f"--port={self._port}", f"--api-key={self.key}"]
        self._flags.put([*flags, *ours])
        return None

    def attach(self, uvicorn: Any) -> None:
        """On the server's event loop."""
        self.uvicorn, self._loop = uvicorn, asyncio.get_running_loop()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def status(self, path: str, key: str) -> int:
        return self._send("GET", path, _authorization(key), None, _CANARY_TIMEOUT)[0]

    def send(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes | None,
        timeout: float = _WARMUP_TIMEOUT,
    ) -> tuple[int, bytes]:
        headers = headers | _authorization(self.key)
        if not hasattr(self, "gate"):
            return self._send(method, path, headers, body, timeout)
        # An activated server has no private port, and its gate may be closed.
        state = self.uvicorn.lifespan.state
        request = asgi_call.request(self.gate.app, state, method, path, headers, body or b"")
        return self.run(asyncio.wait_for(request, _CANARY_TIMEOUT))

    def warm_up(self, built_in: Iterable[Request], canaries: Iterable[Request]) -> None:
        """The first of `canaries` that the server accepts becomes the canary."""
        for request in built_in:
            self._post(request)  # a model without a chat template, say, turns some of these down
        for self._canary in canaries:
            if self._post(self._canary)[0] == 200:
                break

    def canary(self) -> bytes:
        assert self._canary is not None
        status, answer = self._post(self._canary, _CANARY_TIMEOUT)
        if status != 200:
            raise CheckpointError(f"{self._name} answered {status} to the canary: {answer[:500]!r}")
        return answer

    def wait_until_disconnected(self) -> None:
        """uvicorn takes a moment to see that our last connection has closed."""
        deadline = time.monotonic() + 30
        while self.uvicorn.server_state.connections:
            if time.monotonic() > deadline:
                raise NotCapturable(f"{self._name} has an HTTP connection open after its warm-up.")
            time.sleep(0.01)

    def activate(
        self, launch: Activation, fds: Fds, configure: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Run `configure`, and then accept on the public sockets instead of the private one."""
        sockets = list(map(adopt, fds))
        secure = tls.context(**launch["tls"]) if launch["tls"] else None
        credentials.set_environment(launch["env"])
        server, config = self.uvicorn, self.uvicorn.config
        config.loaded_app = self.gate = Gate(config.loaded_app)

        def protocol() -> Any:
            return config.http_protocol_class(
                config=config, server_state=server.server_state, app_state=server.lifespan.state
            )

        async def listen() -> None:
            await server.on_tick(0)  # or the Date header is that of the capture
            while server.servers:
                server.servers.pop().close()
            for sock in sockets:
                server.servers.append(
                    await self._loop.create_server(
                        protocol, sock=sock, ssl=secure, backlog=config.backlog
                    )
                )

        self.run(configure())
        try:
            self.run(listen())
        except OSError as error:
            raise ConfigError(f"Cannot listen on {launch['url']}: {error.strerror}.") from None
        for name in self._loggers:
            logging.getLogger(name).removeFilter(self._not_premature)

    def _not_premature(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(self._ready_lines)

    def _post(self, request: Request, timeout: float = _WARMUP_TIMEOUT) -> tuple[int, bytes]:
        path, body = request
        headers = {"Content-Type": "application/json"}
        return self.send("POST", path, headers, json.dumps(body).encode(), timeout)

    def _send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None, timeout: float
    ) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=timeout)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


def _authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}
