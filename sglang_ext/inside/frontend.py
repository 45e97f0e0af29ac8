"""The HTTP process's side. The owner calls these functions, each on a thread of its own.

Until `activate`, the server listens on a loopback port with a key that only this module knows.
"""

import asyncio
import http.client
import json
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ray_ckpt.errors import CheckpointError, ConfigError, NotCapturable
from sglang_ext import tls
from sglang_ext.inside import credentials, private, traffic
from sglang_ext.listen import LOOPBACK, adopt, free_port

_WARMUP_TIMEOUT, _CANARY_TIMEOUT = 1800, 120

_obstacle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
_flags: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
_warm = threading.Event()


class _Server:
    installed = False
    uvicorn: Any
    loop: asyncio.AbstractEventLoop
    port: int
    key: str
    canary: traffic.Request


def install() -> None:
    private.hook(private.HTTP_STARTS, _note_server)
    private.hook(private.WARMED_UP, _note_warm)
    _Server.installed = True


def wait_for_flags() -> list[str]:
    """On the main thread: import SGLang while the owner downloads the model."""
    try:
        private.load_plugins()
    except (ImportError, AttributeError) as error:
        _obstacle.put(f"its plugins cannot be loaded ({error})")
    else:
        if not _Server.installed:
            _obstacle.put("it did not load ray-ckpt's plugin")
        else:
            lacking = private.missing()
            _obstacle.put(lacking and f"it has no {lacking}")
    return _flags.get()


def start(flags: list[str]) -> str | None:
    """Returns when SGLang is up, or with the reason why this version cannot be hooked."""
    if obstacle := _obstacle.get():
        return obstacle
    _Server.port = free_port()
    # With any key at all, every version installs the middleware that will check the real ones.
    _Server.key = secrets.token_hex(16)
    for name in (private.LISTENING_LOGGER, private.READY_LOGGER):
        logging.getLogger(name).addFilter(_not_premature)
    _flags.put([*flags, f"--host={LOOPBACK}", f"--port={_Server.port}", f"--api-key={_Server.key}"])
    _warm.wait()
    try:
        return None if _keys_can_change() else "its API keys cannot be replaced"
    except (AttributeError, ValueError, TypeError) as error:
        return f"its settings cannot be replaced ({error})"


def warm_up(own: list[tuple[str, str, Any]]) -> None:
    """`own` has the user's requests: where each is written, its path and its body."""
    name, generates, on_cpu = private.model_facts()
    for request in traffic.warmup(name, generates, on_cpu):
        _post(request)  # a model without a chat template, say, turns some of these down
    for where, path, body in own:
        status, answer = _post((path, body))
        if status != 200:
            text = answer[:500].decode(errors="replace")
            raise ConfigError(f"{where}: SGLang answered {status} to POST {path}: {text}")
    for _Server.canary in traffic.canaries(generates, on_cpu):
        if _post(_Server.canary)[0] == 200:
            break
    order({"do": "flush"})


def canary() -> str:
    """It leaves the prefix cache empty, so that the next one computes everything again too."""
    status, answer = _post(_Server.canary, timeout=_CANARY_TIMEOUT)
    order({"do": "flush"})
    if status != 200:
        raise CheckpointError(f"SGLang answered {status} to the canary: {answer[:500]!r}")
    return traffic.result(answer)


def order(message: dict[str, Any]) -> None:
    async def send() -> None:
        private.send_order(message)

    _on_loop(send())


def hold() -> None:
    order({"do": "hold"})
    deadline = time.monotonic() + 30
    while private.open_connections(_Server.uvicorn):  # uvicorn has yet to see our last one close
        if time.monotonic() > deadline:
            raise NotCapturable("SGLang still has an HTTP connection open after its warm-up.")
        time.sleep(0.01)


def activate(launch: dict[str, Any], *, fds: list[int]) -> None:
    """Take on this launch's settings, and then its sockets."""
    sockets = list(map(adopt, fds))
    secure = tls.context(**launch["tls"]) if launch["tls"] else None
    credentials.hand_back(launch["env"])

    async def go() -> None:
        private.set_frontend_fields(launch["fields"])
        private.report(launch["flags"], launch["snapshot"])
        private.send_order({"do": "activate", "fields": launch["fields"], "env": launch["env"]})
        await private.listen(_Server.uvicorn, sockets, secure)

    try:
        _on_loop(go())
    except OSError as error:
        raise ConfigError(f"Cannot listen on {launch['url']}: {error.strerror}.") from None
    for name, line in (
        (
            private.LISTENING_LOGGER,
            f"{private.LISTENING_LINE} {launch['url']} (Press CTRL+C to quit)",
        ),
        (private.READY_LOGGER, private.READY_LINE),
    ):
        logging.getLogger(name).removeFilter(_not_premature)
        logging.getLogger(name).info(line)


def _note_server(original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> Any:
    _Server.uvicorn, _Server.loop = server, asyncio.get_running_loop()
    return original(server, *args, **kwargs)


def _note_warm(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _warm.set()


def _not_premature(record: logging.LogRecord) -> bool:
    """Scripts wait for these lines, and then connect."""
    return not str(record.msg).startswith((private.READY_LINE, private.LISTENING_LINE))


def _keys_can_change() -> bool:
    """Try it now: later, a key that did not take would leave the server open, or locked."""
    first, second, admin = _Server.key, secrets.token_hex(16), secrets.token_hex(16)
    private.set_frontend_fields({"api_key": second, "admin_api_key": admin})
    tries = [("/v1/models", first), ("/v1/models", second), ("/flush_cache", second)]
    answers = [_send("GET", path, None, key, _CANARY_TIMEOUT)[0] for path, key in tries]
    private.set_frontend_fields({"api_key": first, "admin_api_key": None})
    return answers == [401, 200, 401]


def _on_loop(work: Coroutine[Any, Any, None]) -> None:
    asyncio.run_coroutine_threadsafe(work, _Server.loop).result()


def _post(request: traffic.Request, timeout: float = _WARMUP_TIMEOUT) -> tuple[int, bytes]:
    path, body = request
    return _send("POST", path, json.dumps(body), _Server.key, timeout)


def _send(method: str, path: str, body: str | None, key: str, timeout: float) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(LOOPBACK, _Server.port, timeout=timeout)
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    try:
        connection.request(method, path, body and body.encode(), headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()
