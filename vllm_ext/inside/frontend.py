"""vLLM's HTTP process. The owner calls these functions: see the protocol `Frontend`."""

import functools
import logging
import queue
import secrets
import sys
import time
from typing import Any

from ray_ckpt.errors import CheckpointError
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.workloads.server.inside import kv_cache
from ray_ckpt.workloads.server.inside.frontend import Activation, HttpServer, check_names, lacking
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from vllm_ext.flags import TABLE
from vllm_ext.inside import engine_core, private, traffic, worker

_http = HttpServer(
    "vLLM",
    (*private.ENTRY_LOGGERS, private.READY_LOGGER),
    (private.ADDRESS_LINE, private.READY_LINE),
    salt_fields=("cache_salt",),
)
_started: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # with an obstacle, if any


class _State:
    api: private.Api
    snapshot: dict[str, Any]


def main() -> None:
    flags = _http.wait_for_flags(check_names(private.NEEDED), TABLE, private.parse_flags)
    private.after_startup(_attach)
    private.serve(flags)
    # vLLM would exit with 0, and a supervisor would take that for the end of a finished job.
    if hasattr(_State, "api") and _State.api.engine_failed:
        sys.exit("vllm-fast-launch: vLLM's engine has died: see its log.")


def start(flags: list[str], data_parallel_size: int) -> str | None:
    if obstacle := _http.start(flags, data_parallel_size) or _started.get():
        return obstacle
    if data_parallel_size > 1 and not _State.api.model_facts()[1]:
        return "it cannot send a pooling model's canary to each of its data-parallel engines"
    try:
        private.reset_metrics()
        return None if _keys_can_change() else "its API keys cannot be replaced"
    except (AttributeError, LookupError, TypeError) as error:
        return f"its keys or metrics cannot be reset ({error!r})"


def count_workers() -> int:
    """Raises an error if a worker's KV cache is not where we look for it."""
    _http.run(_State.api.in_engine_cores(engine_core.attach))
    missing = _http.run(_State.api.in_workers(private.missing_kv_field))
    for field in missing:
        kv_cache.require_found("vLLM", field)
    return len(missing)


def warm_up() -> None:
    name, generates, on_cpu = _State.api.model_facts()
    _http.warm_up(traffic.warmup(name, generates, on_cpu), traffic.canaries(name, generates))
    _reset_prefix_cache()


def canary() -> str:
    results = []
    for engine in range(_http.data_parallel_size):
        route = {"X-Data-Parallel-Rank": str(engine)} if _http.data_parallel_size > 1 else {}
        results.append(traffic.result(_http.canary(route, {})))
        if not _http.is_activated:
            _reset_prefix_cache()
    return "".join(results)


def empty_cache() -> None:
    _wait_until_idle(clear_cache=True)
    # Reset the prefix cache first, or a later request would reuse blocks that we have zeroed.
    _reset_prefix_cache()
    _http.run(_State.api.in_workers(worker.clear_cache))


def pause_gpu_work(sleep: SleepOrder | None) -> None:
    assert sleep is not None
    # This takes 20 ms, so an engine with one rank is otherwise paused wherever it is.
    if not sleep["at_once"] and (sleep["ranks"] > 1 or _has_whole_buffers()):
        _wait_until_idle(clear_cache=False)
    _http.start_task(_State.api.in_engine_cores(engine_core.pause, sleep))  # it ends at the wake


def unpause_gpu_work() -> None:
    _http.run(_State.api.unpause())


def use(name: str, arguments: bytes | None) -> bytes:
    return _http.use(_State.api.state, name, arguments)


def lacks(names: list[str]) -> list[str]:
    return lacking(_State.api.state, names)


misread = _http.misread
send = _http.send
wait_until_disconnected = _http.wait_until_disconnected
pause_requests = _http.pause_requests
unpause_requests = _http.unpause_requests


def activate(launch: Activation, fds: Fds) -> None:
    api = _State.api
    fields = launch["fields"]

    async def configure() -> None:
        await api.in_workers(worker.activate, fields["seed"], launch["env"])
        api.set_keys(fields["api_keys"])
        _http.key = next(iter(fields["api_keys"]), _http.key)
        api.set_address(fields["host"], fields["port"])
        _State.snapshot = launch["snapshot"]
        private.reset_metrics()

    _http.activate(launch, fds, configure)
    entry = next((name for name in private.ENTRY_LOGGERS if name in sys.modules), "vllm")
    logging.getLogger(entry).info("%s %s", private.ADDRESS_LINE, launch["url"])
    logging.getLogger(private.READY_LOGGER).info(private.READY_LINE)


def _attach(server: Any) -> None:
    _http.attach(server)
    try:
        _State.api = private.Api(server)
        _State.api.add_route("/v1/snapshot", _describe_start)  # under /v1, the API key guards it
    except AttributeError as error:
        _started.put(f"its application is not as expected ({error})")
    else:
        _started.put(None)


async def _describe_start() -> Any:
    return _State.snapshot


@functools.cache
def _has_whole_buffers() -> bool:
    return any(_http.run(_State.api.in_engine_cores(engine_core.has_whole_buffers)))


def _wait_until_idle(clear_cache: bool) -> None:
    _http.run(_State.api.pause(clear_cache))
    # Data-parallel engines stay paused, since a late message of their coordinator could start them.
    if _http.data_parallel_size == 1:
        unpause_gpu_work()


def _reset_prefix_cache() -> None:
    """Retry, because vLLM may free a request's blocks one step after it has sent the answer."""
    deadline = time.monotonic() + 30
    while not _http.run(_State.api.reset_prefix_cache()):
        if time.monotonic() > deadline:
            raise CheckpointError("vLLM would not reset its prefix cache.")
        time.sleep(0.002)


def _keys_can_change() -> bool:
    """Whether the running server obeys a change of its API keys.

    We test this before the capture. A change that failed in a copy would leave it open to anyone,
    or locked for everyone.
    """
    first = _http.key
    second = secrets.token_hex(16)
    answers = []
    for keys in ([], [second], [first]):
        _State.api.set_keys(keys)
        answers += [_http.status("/v1/models", key) for key in (first, second)]
    return answers == [200, 200, 401, 200, 200, 401]
