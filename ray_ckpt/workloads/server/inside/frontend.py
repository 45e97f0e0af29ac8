"""The HTTP process of a hooked server, and every use of uvicorn's internals.

Until it is activated, the server listens on a loopback port with a key that only this module knows.
"""

import asyncio
import http.client
import json
import logging
import pkgutil
import queue
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, TypedDict, TypeVar

from ray_ckpt.errors import CheckpointError, ConfigError, NotCapturable
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.server import tls
from ray_ckpt.workloads.server.flags import FlagTable
from ray_ckpt.workloads.server.inside import asgi_call, credentials, flag_check
from ray_ckpt.workloads.server.inside.gate import Gate
from ray_ckpt.workloads.server.inside.traffic import Request
from ray_ckpt.workloads.server.listen import LOOPBACK, adopt, free_port

T = TypeVar("T")

_WARMUP_TIMEOUT, _CANARY_TIMEOUT = 1800, 120


class Activation(TypedDict):
    """The settings that belong to one launch, and are therefore kept out of the snapshot."""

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
    key: str  # an API key that the server accepts now
    gate: Gate  # set when the server is activated

    def __init__(self, name: str, loggers: Iterable[str], ready_lines: tuple[str, ...]) -> None:
        """Users' scripts connect once the log shows `ready_lines`, so we hide those until then."""
        self._name = name
        self._loggers = list(loggers)
        self._ready_lines = ready_lines
        self._obstacle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._flags: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        self._canary: Request | None = None

    def wait_for_flags(
        self, obstacle: str | None, table: FlagTable, parse: flag_check.Parse
    ) -> list[str]:
        """The main thread calls this once it has checked the hooks, and then runs the server.

        It never returns if there is an obstacle to snapshots, because the owner ends the process.
        """
        flags = self._flags.get()
        if not obstacle:
            flags, obstacle = flag_check.check(flags, table, parse)
        self._obstacle.put(obstacle)
        if obstacle:
            threading.Event().wait()
        return flags

    def start(self, flags: list[str]) -> str | None:
        """Give the flags to the main thread. Returns the obstacle to snapshots, if it found one."""
        self._port = free_port()
        # Given any API key, the server installs the middleware that will later check the real ones.
        self.key = secrets.token_hex(16)
        for name in self._loggers:
            logging.getLogger(name).addFilter(self._not_premature)
        ours = [f"--host={LOOPBACK}", f"--port={self._port}", f"--api-key={self.key}"]
        self._flags.put([*flags, *ours])
        return self._obstacle.get()

    def attach(self, uvicorn: Any) -> None:
        """Remember the running uvicorn server. Call this on its event loop."""
        self.uvicorn = uvicorn
        self._loop = asyncio.get_running_loop()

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

    def close_gate(self, timeout: float | None) -> int:
        return self.run(self.gate.close(timeout))

    def open_gate(self) -> None:
        self.run(self.gate.open())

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
            await server.on_tick(0)  # otherwise the Date header has the time of the capture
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


def check_names(names: Iterable[str]) -> str | None:
    """Returns an obstacle to snapshots if the server lacks one of these private names."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"it has no {name.removesuffix('.__wrapped__')}"
    return None


def _authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}
