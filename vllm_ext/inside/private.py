"""The internals of vLLM, apart from its scheduler. Written against vLLM 0.26.0 and 0.35.0."""

import asyncio
import functools
import logging
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ray_ckpt.inputs.inside import after_import

_MAIN = "vllm.entrypoints.cli.main:main"
_SERVE_COMMAND = "vllm.entrypoints.cli.serve:ServeSubcommand"
_PARSER = "vllm.utils.argparse_utils:FlexibleArgumentParser"
_WORKER_MODULE = "vllm.v1.worker.worker_base"
_CORE_MODULE = "vllm.v1.engine.core"
_BLOCKS = "vllm.v1.core.block_pool:BlockPool"
_ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
_ENGINE_NEEDS = "errored shutdown pause_generation resume_generation"
NEEDED = (
    _MAIN,
    _SERVE_COMMAND,
    _PARSER,
    f"{_WORKER_MODULE}:WorkerBase",
    f"{_CORE_MODULE}:EngineCore.collective_rpc",
    f"{_BLOCKS}.get_new_blocks",
    f"{_BLOCKS}.evict_blocks",
    "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue.get_all_free_blocks",
    "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async",
    "vllm.utils.torch_utils:set_random_seed",
    *(f"{_ENGINE}.{name}" for name in _ENGINE_NEEDS.split()),
)

# The module that starts the HTTP server, by version.
ENTRY_LOGGERS = (
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.entrypoints.openai.api_server",
)
ADDRESS_LINE = "Starting vLLM server on"
READY_LINE = "Application startup complete."
READY_LOGGER = "uvicorn.error"


def parse_flags(flags: list[str]) -> dict[str, Any]:
    """The value that `vllm serve` gives each field for these flags, which name no model."""
    parser = pkgutil.resolve_name(_PARSER)(prog="vllm")
    pkgutil.resolve_name(_SERVE_COMMAND)().subparser_init(parser.add_subparsers())
    return dict(vars(parser.parse_args(["serve", "any-model", *flags])))


def serve(flags: list[str]) -> None:
    sys.argv[:] = ["vllm", "serve", *flags]
    pkgutil.resolve_name(_MAIN)()


def turn_off_fused_all_reduce() -> None:
    """Keep vLLM from making FlashInfer's workspace, which ranks share. It then uses NCCL."""

    def not_by_default(config: Any) -> None:
        # This is part of the key of vLLM's compile cache, so no graph with the fusion is reused.
        for defaults in config.OPTIMIZATION_LEVEL_TO_CONFIG.values():
            defaults["compilation_config"]["pass_config"]["fuse_allreduce_rms"] = False

    def unavailable(all_reduce: Any) -> None:
        # Some models, such as Qwen3.5, ask for the workspace whatever the settings are.
        all_reduce._create_workspace = lambda *args, **kwargs: None

    after_import.call("vllm.config.vllm", not_by_default)
    after_import.call("vllm.distributed.device_communicators.flashinfer_all_reduce", unavailable)


# The process that serves HTTP.


def after_startup(function: Callable[[Any], None]) -> None:
    """Have `function` called on the event loop with the uvicorn server, once that listens."""
    server_class = pkgutil.resolve_name("uvicorn:Server")
    original = server_class.startup

    @functools.wraps(original)
    async def startup(server: Any, *args: Any, **kwargs: Any) -> None:
        await original(server, *args, **kwargs)
        if server.started:
            server_class.startup = original
            function(server)

    server_class.startup = startup


class Api:
    """The application that a uvicorn server runs, and its engine."""

    def __init__(self, server: Any) -> None:
        self._app = server.config.app
        self.state = self._app.state
        self._engine = self.state.engine_client
        self._is_paused = False
        self._failed_at_shutdown: list[bool] = []
        shutdown = self._engine.shutdown

        def note_and_shut_down(*args: Any, **kwargs: Any) -> Any:
            self._failed_at_shutdown.append(self._engine.errored)  # afterwards it is always true
            return shutdown(*args, **kwargs)

        self._engine.shutdown = note_and_shut_down

    @property
    def engine_failed(self) -> bool:
        return any(self._failed_at_shutdown[:1])

    def model_facts(self) -> tuple[str, bool, bool]:
        """The served name, whether the model generates text, and whether it runs on a CPU."""
        from vllm.platforms import current_platform

        args = self.state.args
        runner = self._engine.model_config.runner_type
        name = (args.served_model_name or [args.model])[0]
        return name, runner == "generate", bool(current_platform.is_cpu())

    def set_keys(self, keys: list[str]) -> None:
        layer = self._app.middleware_stack
        while not hasattr(layer, "api_tokens"):
            layer = layer.app
        type(layer).__init__(layer, layer.app, tokens=keys)
        vars(layer).pop("verify_token", None)
        if not keys:  # vLLM would have left this layer out
            layer.verify_token = lambda headers: True
        self.state.args.api_key = keys or None

    def set_address(self, host: str, port: int) -> None:
        self.state.args.host = host
        self.state.args.port = port

    def add_route(self, path: str, answer: Callable[[], Any]) -> None:
        self._app.add_api_route(path, answer, methods=["GET"], include_in_schema=False)

    async def reset_prefix_cache(self) -> bool:
        """Returns False while a request still uses blocks of the cache."""
        return all(await self._in_each_engine("reset_prefix_cache", False, False))

    async def pause(self, clear_cache: bool) -> None:
        """Returns once no engine has a step under way."""
        await self._engine.pause_generation(mode="wait", clear_cache=clear_cache)
        self._is_paused = True

    async def unpause(self) -> None:
        # Data-parallel engines resume in a collective, which one that is running would not join.
        if self._is_paused:
            await self._engine.resume_generation()
            self._is_paused = False

    async def in_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call a function of `add_to_workers` on every rank, between two steps."""
        name = method_name(function)
        by_engine = await self._in_each_engine("collective_rpc", name, None, args, None)
        return [result for results in by_engine for result in results]

    async def in_engine_cores(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call a function of `add_to_engine_cores` in each scheduler, between two steps."""
        return await self._in_each_engine(method_name(function), *args)

    async def _in_each_engine(self, method: str, *args: Any) -> list[Any]:
        """With data parallelism, vLLM's public calls would return only the first one's result."""
        client = self._engine.engine_core
        calls = (client._call_utility_async(method, *args, engine=it) for it in client.core_engines)
        return list(await asyncio.gather(*calls))


def reset_metrics() -> None:
    """Zero the counters and histograms in place, since vLLM keeps a reference to each series."""
    client = sys.modules["prometheus_client"]
    for metric in list(client.REGISTRY._collector_to_names):
        if isinstance(metric, client.Counter | client.Histogram | client.Summary):
            for series in list(metric._metrics.values()) if metric._is_parent() else [metric]:
                series._metric_init()


# The processes that run the model.


def add_to_workers(function: Callable[..., Any]) -> None:
    """Make `function` a method of vLLM's workers, if this process has imported their class.

    --worker-extension-cls does the same, but takes only one class, and that is the user's.
    """
    if module := sys.modules.get(_WORKER_MODULE):
        setattr(module.WorkerBase, method_name(function), function)


def add_to_engine_cores(function: Callable[..., Any]) -> None:
    if module := sys.modules.get(_CORE_MODULE):
        setattr(module.EngineCore, method_name(function), function)


def method_name(function: Callable[..., Any]) -> str:
    return f"ray_ckpt_{function.__name__}"


def missing_kv_field(worker: Any) -> str | None:
    """The first field that the next two functions need and this worker lacks.

    It also warns if the KV cache will not be emptied.
    """
    log = logging.getLogger(__name__)
    try:
        attrgetter("model_runner.kv_caches")(worker)
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
    except AttributeError as error:
        return f"{type(error.obj).__name__}.{error.name}"
    for layer in layers:
        if "StaticSink" in type(layer).__name__ and not hasattr(layer, "sink_len"):
            return f"{type(layer).__name__}.sink_len"
    if has_constants_in_kv_cache(worker):
        log.warning("This model has constants in its KV cache, so snapshots and sleeps include it.")
    elif not worker.model_runner.kv_caches:
        log.warning("ray-ckpt found no KV cache in vLLM. If there is one, it will be stored.")
    return None


def kv_buffers(worker: Any) -> list[tuple[Any, list[Any]]]:
    """The buffers behind the caches of all layers, which vLLM creates as zeros, and their views.

    They contain keys and values, recurrent state, index keys and per-token scales, for the draft
    model too. vLLM's own sleep mode discards the same buffers. Global scales are kept elsewhere.
    We take whole buffers, because the layers' views overlap and have gaps.
    """
    buffers: dict[int, tuple[Any, list[Any]]] = {}
    for layer in worker.model_runner.kv_caches:
        for view in layer if isinstance(layer, list | tuple) else [layer]:
            storage = view.untyped_storage()
            whole = view.new_empty(0, dtype=sys.modules["torch"].uint8).set_(storage)
            buffers.setdefault(storage.data_ptr(), (whole, []))[1].append(view)
    return list(buffers.values())


def has_constants_in_kv_cache(worker: Any) -> bool:
    """Static attention sinks are written to the cache's first blocks once, and never again."""
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return any(getattr(layer, "sink_len", 0) for layer in layers)


def synchronize(worker: Any) -> None:
    if worker.device is not None and worker.device.type == "cuda":
        sys.modules["torch"].cuda.synchronize(worker.device)


def set_seed(seed: int) -> None:
    from vllm.utils.torch_utils import set_random_seed

    set_random_seed(seed)
