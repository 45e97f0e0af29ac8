"""SGLang's HTTP process. The owner calls these functions: see the protocol `Frontend`."""

import logging
import secrets
import threading
from collections.abc import Callable
from typing import Any

from ray_ckpt.errors import Busy
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.server.inside.frontend import Activation, HttpServer, check_names, lacking
from ray_ckpt.workloads.server.inside.gate import Gate
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from sglang_ext.flags import TABLE
from sglang_ext.inside import private, traffic

_http = HttpServer(
    "SGLang",
    (private.LISTENING_LOGGER, private.READY_LOGGER),
    (private.LISTENING_LINE, private.READY_LINE),
    salt_fields=("cache_salt", "extra_key"),
)
_installed = threading.Event()
_listening = threading.Event()
_warm = threading.Event()
# This process uses the GPU itself while it prepares a request's images, video or audio.
_media = Gate()
_MEDIA_SECONDS = 2  # how long a pause of running requests waits for that work


def install() -> None:
    private.hook(private.HTTP_STARTS, _note_server)
    private.hook(private.WARMED_UP, _note_warm)
    _installed.set()


def wait_for_flags() -> list[str]:
    return _http.wait_for_flags(_obstacle(), TABLE, private.parse_flags)


def start(flags: list[str], data_parallel_size: int) -> str | None:
    # SGLang would draw its seed from 0 to 2**30. A small one cannot be told from a constant, and
    # lifecycle/seeds.py would then initialise the server twice. `activate` replaces this seed.
    seed = secrets.SystemRandom().randrange(1 << 29, 1 << 30)
    if obstacle := _http.start([*flags, f"--random-seed={seed}"], data_parallel_size):
        return obstacle
    _listening.wait()  # with --skip-server-warmup, SGLang reports that it is warm before it listens
    _warm.wait()
    try:
        return None if _keys_can_change() else "its API keys cannot be replaced"
    except (AttributeError, ValueError, TypeError) as error:
        return f"its settings cannot be replaced ({error})"


def warm_up() -> None:
    name, generates, on_cpu = private.model_facts()
    canaries = traffic.canaries(generates, on_cpu, one_prompt=_http.data_parallel_size > 1)
    _http.warm_up(traffic.warmup(name, generates, on_cpu), canaries)
    _flush()


def canary() -> str:
    results = []
    for group in range(_http.data_parallel_size):
        route = {"routed_dp_rank": group} if _http.data_parallel_size > 1 else {}
        try:
            results.append(traffic.result(_http.canary({}, route)))
        finally:
            if not _http.is_activated:
                _flush()
    return "".join(results)


def pause_gpu_work(sleep: SleepOrder | None) -> None:
    if sleep and sleep["at_once"] and _http.run(_media.close(_MEDIA_SECONDS)):
        raise Busy(
            f"It has been fetching or preparing a request's media for over {_MEDIA_SECONDS} s.",
            fix="Let its requests finish.",
        )
    _http.run(_order({"do": "pause", "sleep": sleep}))


def use(name: str, arguments: bytes | None) -> bytes:
    return _http.use(private.state(), name, arguments)


def lacks(names: list[str]) -> list[str]:
    return lacking(private.state(), names)


misread = _http.misread
send = _http.send
wait_until_disconnected = _http.wait_until_disconnected
pause_requests = _http.pause_requests


def unpause_requests() -> None:
    _http.run(_media.open())
    _http.unpause_requests()


def activate(launch: Activation, fds: Fds) -> None:
    async def configure() -> None:
        private.set_frontend_fields(launch["fields"])
        _http.key = launch["fields"]["api_key"] or _http.key
        private.wrap_media_processing(_media.run)
        private.report(launch["flags"], launch["snapshot"])
        await _order_and_keep_ahead(
            {"do": "activate", "fields": launch["fields"], "env": launch["env"]}
        )

    _http.activate(launch, fds, configure)
    listening = f"{private.LISTENING_LINE} {launch['url']} (Press CTRL+C to quit)"
    logging.getLogger(private.LISTENING_LOGGER).info(listening)
    logging.getLogger(private.READY_LOGGER).info(private.READY_LINE)


def _obstacle() -> str | None:
    try:
        private.load_plugins()
    except (ImportError, AttributeError) as error:
        return f"its plugins cannot be loaded ({error})"
    if not _installed.is_set():
        return "it did not load ray-ckpt's plugin"
    return check_names(private.NEEDED)


def _flush() -> None:
    _http.run(_order_and_keep_ahead({"do": "flush"}))


async def _order(message: dict[str, Any]) -> None:
    private.send_order({**message, "data_parallel": _http.data_parallel_size > 1})


async def _order_and_keep_ahead(message: dict[str, Any]) -> None:
    """Send an order that the schedulers carry out before any later request."""
    await _order(message)
    if _http.data_parallel_size > 1:  # with DP attention, requests have queues of their own
        await private.wait_for_schedulers()


async def _note_server(
    original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any
) -> None:
    _http.attach(server)
    await original(server, *args, **kwargs)
    _listening.set()


def _note_warm(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _warm.set()


def _keys_can_change() -> bool:
    """Whether the running server obeys a change of its API keys.

    We test this before the capture. A change that failed in a copy would leave it open to anyone,
    or locked for everyone.
    """
    first = _http.key
    second = secrets.token_hex(16)
    admin = secrets.token_hex(16)
    private.set_frontend_fields({"api_key": second, "admin_api_key": admin})
    tries = [("/v1/models", first), ("/v1/models", second), ("/flush_cache", second)]
    answers = [_http.status(path, key) for path, key in tries]
    private.set_frontend_fields({"api_key": first, "admin_api_key": None})
    return answers == [401, 200, 401]
