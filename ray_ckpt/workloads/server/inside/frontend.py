"""Controls the HTTP server of SGLang or vLLM from within its own process.

The server starts on a private loopback port, with a temporary API key that only this module knows,
and it is warmed up and captured in that state. To "activate" it is to give it one launch's public
sockets, API keys and other settings. An "obstacle" is a reason why the server cannot be captured.

This file has every use of uvicorn's internals.
"""

import asyncio
import http.client
import inspect
import json
import logging
import pickle
import pkgutil
import queue
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, TypedDict, TypeVar

from ray_ckpt.errors import CheckpointError, ConfigError, NotCapturable
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.server import tls
from ray_ckpt.workloads.server.flags import FlagTable
from ray_ckpt.workloads.server.inside import asgi_call, credentials, flag_check
from ray_ckpt.workloads.server.inside.request_pauser import RequestPauser
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from ray_ckpt.workloads.server.inside.traffic import Request
from ray_ckpt.workloads.server.listen import LOOPBACK, adopt, free_port

T = TypeVar("T")

_WARMUP_TIMEOUT = 1800
_CANARY_TIMEOUT = 120


class Activation(TypedDict):
    """The settings that belong to one launch, and are therefore kept out of the snapshot."""

    fields: dict[str, Any]  # the host, the port, the API keys and the seed
    url: str  # the public address, for the log
    tls: dict[str, str]  # the arguments of tls.context. Empty means plain HTTP
    env: dict[str, str | None]  # the variables that contain credentials. None means not set
    flags: list[str]  # the command line without its secrets, for the server to report
    snapshot: dict[str, Any]  # the CheckpointInfo, for the server to report


class Frontend(Protocol):
    """The functions of sglang_ext.inside.frontend and vllm_ext.inside.frontend.

    The owner calls them in the HTTP server's process, and each call runs on a new thread.
    """

    def start(self, flags: list[str], data_parallel_size: int) -> str | None:
        """Start the server with these flags. Return None once it is up, or else an obstacle."""

    def send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> tuple[int, bytes]:
        """Send one of the user's requests, and return the status and the body of the answer."""

    def warm_up(self) -> None:
        """Send the built-in requests, and leave the prefix cache empty."""

    def canary(self) -> str:
        """Return the canary's result, from each data-parallel group.

        No run reuses the cached prefix of another. Until the server is activated, this empties the
        prefix cache.
        """

    def pause_gpu_work(self, sleep: SleepOrder | None) -> None:
        """Send each scheduler the order that makes it call `step_pauser.pause`."""

    def activate(self, launch: Activation, fds: Fds) -> None:
        """Apply this launch's settings, and then accept clients on the sockets in `fds`."""

    def misread(self, flags: list[str], settings: dict[str, Any]) -> list[str]:
        """Name the settings to which the flags give another value. Call it once, before `start`."""

    def use(self, name: str, arguments: bytes | None) -> bytes:
        """Run `HttpServer.use` on the object in which the server keeps its state."""

    def lacks(self, names: list[str]) -> list[str]:
        """Return those of the dotted names that this state does not have, or has as None."""

    def wait_until_disconnected(self) -> None: ...

    def pause_requests(self, timeout: float | None) -> int:
        """Make new requests wait. Returns how many others have not finished in time."""

    def unpause_requests(self) -> None: ...


class HttpServer:
    """The part of a `Frontend` that is the same for SGLang and vLLM."""

    uvicorn: Any
    key: str  # an API key that the server accepts now
    data_parallel_size: int
    pauser: RequestPauser  # set when the server is activated

    def __init__(
        self,
        name: str,
        loggers: Iterable[str],
        ready_lines: tuple[str, ...],
        salt_fields: tuple[str, ...],
    ) -> None:
        """`ready_lines` are the starts of the lines with which `loggers` announce the server.

        Users' scripts connect as soon as they see those, so we hide them until it is activated.
        A request shares cached prefixes only with those that have the same `salt_fields`.
        """
        self._name = name
        self._loggers = list(loggers)
        self._ready_lines = ready_lines
        self._salt_fields = salt_fields
        self._obstacle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._flags: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
        self._parser: queue.SimpleQueue[tuple[FlagTable, flag_check.Parse]] = queue.SimpleQueue()
        self._canary: Request | None = None

    def wait_for_flags(
        self, obstacle: str | None, table: FlagTable, parse: flag_check.Parse
    ) -> list[str]:
        """The main thread calls this once it has checked the hooks, and then runs the server.

        It never returns if there is an obstacle to snapshots, because the owner ends the process.
        """
        self._parser.put((table, parse))
        flags = self._flags.get()
        if not obstacle:
            flags, obstacle = flag_check.check(flags, table, parse)
        self._obstacle.put(obstacle)
        if obstacle:
            threading.Event().wait()
        return flags

    def misread(self, flags: list[str], settings: dict[str, Any]) -> list[str]:
        """It waits for the main thread's imports, because the parser needs the same modules."""
        return flag_check.misread(flags, settings, *self._parser.get())

    def start(self, flags: list[str], data_parallel_size: int) -> str | None:
        """Give the flags to the main thread. Returns the obstacle to snapshots, if it found one."""
        self.data_parallel_size = data_parallel_size
        self._port = free_port()
        # Given any API key, the server installs the middleware that will later check the real ones.
        self.key = secrets.token_hex(16)
        for name in self._loggers:
            logging.getLogger(name).addFilter(self._hide_ready_lines)
        ours = [f"--host={LOOPBACK}", f"--port={self._port}", f"--api-key={self.key}"]
        self._flags.put([*flags, *ours])
        return self._obstacle.get()

    def attach(self, uvicorn: Any) -> None:
        """Remember the running uvicorn server. Call this on its event loop."""
        self.uvicorn = uvicorn
        self._loop = asyncio.get_running_loop()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the server's event loop, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def start_task(self, work: Coroutine[Any, Any, Any]) -> None:
        self._task = asyncio.run_coroutine_threadsafe(work, self._loop)

    @property
    def is_activated(self) -> bool:
        return hasattr(self, "pauser")

    def use(self, state: object, name: str, arguments: bytes | None) -> bytes:
        """Call the method with this dotted name on the event loop, and return its pickled result.

        `arguments` is a pickle of (args, kwargs). Without it, the attribute is only read.
        """

        async def evaluate() -> Any:
            found = attrgetter(name)(state)
            if arguments is None:
                return found
            args, kwargs = pickle.loads(arguments)
            result = found(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return pickle.dumps(self.run(evaluate()))

    def status(self, path: str, key: str) -> int:
        """Return the HTTP status that a GET with this API key gets on the private port."""
        return self._send_privately("GET", path, _authorization(key), None, _CANARY_TIMEOUT)[0]

    def send(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes | None,
        timeout: float = _WARMUP_TIMEOUT,
    ) -> tuple[int, bytes]:
        headers = headers | _authorization(self.key)
        if not self.is_activated:
            return self._send_privately(method, path, headers, body, timeout)
        # An activated server has no private port any more, and its requests may be paused. So call
        # the application directly, behind the pauser.
        state = self.uvicorn.lifespan.state
        body = self._salted(body or b"")
        request = asgi_call.request(self.pauser.app, state, method, path, headers, body)
        return self.run(asyncio.wait_for(request, _CANARY_TIMEOUT))

    def warm_up(self, built_in: Iterable[Request], canaries: Iterable[Request]) -> None:
        """Send the built-in requests, and choose the first of `canaries` that is accepted."""
        for request in built_in:
            self._post(request)  # a failure is normal, as for chat if the model has no template
        for self._canary in canaries:
            if self._post(self._canary)[0] == 200:
                break

    def canary(self, headers: dict[str, str], fields: dict[str, Any]) -> bytes:
        """Send the canary request, with these added to its headers and to its body."""
        assert self._canary is not None
        path, body = self._canary
        status, answer = self._post((path, body | fields), _CANARY_TIMEOUT, headers)
        if status != 200:
            raise CheckpointError(f"{self._name} answered {status} to the canary: {answer[:500]!r}")
        return answer

    def wait_until_disconnected(self) -> None:
        """Wait until uvicorn has closed our last connection, which a snapshot cannot keep."""
        deadline = time.monotonic() + 30
        while self.uvicorn.server_state.connections:
            if time.monotonic() > deadline:
                raise NotCapturable(f"{self._name} has an HTTP connection open after its warm-up.")
            time.sleep(0.01)

    def pause_requests(self, timeout: float | None) -> int:
        return self.run(self.pauser.gate.close(timeout))

    def unpause_requests(self) -> None:
        self.run(self.pauser.gate.open())

    def activate(
        self, launch: Activation, fds: Fds, configure: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Run `configure`, and then accept on the public sockets instead of the private one."""
        sockets = list(map(adopt, fds))
        secure = tls.context(**launch["tls"]) if launch["tls"] else None
        credentials.set_environment(launch["env"])
        server = self.uvicorn
        config = server.config
        config.loaded_app = self.pauser = RequestPauser(config.loaded_app)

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
            logging.getLogger(name).removeFilter(self._hide_ready_lines)

    def _salted(self, body: bytes) -> bytes:
        """Keep a canary from reusing a cached prefix, which would change its result's last bits."""
        with suppress(ValueError, TypeError):  # only a JSON object can have a salt
            salts = dict.fromkeys(self._salt_fields, secrets.token_hex(16))
            return json.dumps(json.loads(body) | salts).encode()
        return body

    def _hide_ready_lines(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(self._ready_lines)

    def _post(
        self,
        request: Request,
        timeout: float = _WARMUP_TIMEOUT,
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        path, body = request
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.send("POST", path, headers, json.dumps(body).encode(), timeout)

    def _send_privately(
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


def lacking(state: object, names: Iterable[str]) -> list[str]:
    """Return those of the dotted names that `state` does not have, or has as None."""

    def lacks(name: str) -> bool:
        try:
            return attrgetter(name)(state) is None
        except AttributeError:
            return True

    return list(filter(lacks, names))


def _authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}
