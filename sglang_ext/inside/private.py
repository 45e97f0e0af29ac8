"""SGLang's internals, apart from its KV cache. Written against SGLang 0.5.17 and 1.0.1."""

import argparse
import functools
import json
import pkgutil
import shlex
import sys
from collections.abc import Callable
from typing import Any

_SCHEDULER_MODULE = "sglang.srt.managers.scheduler"
_HTTP_MODULE = "sglang.srt.entrypoints.http_server"
_SENDER = "ray_ckpt"

HTTP_STARTS = "uvicorn.Server.startup"
WARMED_UP = f"{_HTTP_MODULE}._wait_and_warmup"
REPORTS_READY = f"{_SCHEDULER_MODULE}.Scheduler.get_init_info"
TAKES_INPUT = f"{_SCHEDULER_MODULE}.Scheduler.process_input_requests"
SLEEPS = f"{_SCHEDULER_MODULE}.Scheduler.maybe_sleep_on_idle"
_COMMUNICATORS = "sglang.srt.distributed.device_communicators"
GATHERS_LOGITS = f"{_COMMUNICATORS}.triton_symm_mem_ag.MultimemAllGatherer.__init__"
PROBES_MULTICAST = f"{_COMMUNICATORS}.symm_workspace.is_multicast_supported"
READY_LOGGER = _HTTP_MODULE
READY_LINE = "The server is fired up and ready to roll!"
LISTENING_LOGGER = "uvicorn.error"
LISTENING_LINE = "Uvicorn running on"

NEEDED = (
    REPORTS_READY,
    TAKES_INPUT,
    SLEEPS,
    f"{_SCHEDULER_MODULE}.Scheduler.flush_cache",
    f"{_SCHEDULER_MODULE}.Scheduler.is_fully_idle",
    f"{_HTTP_MODULE}._global_state",
    "sglang.srt.managers.io_struct.RpcReqInput",
    "sglang.srt.mem_cache.base_prefix_cache.EvictParams",
    "sglang.srt.managers.tokenizer_manager.TokenizerManager._dispatch_to_scheduler",
    "sglang.srt.managers.tokenizer_manager.TokenizerManager.get_internal_state",
    "sglang.srt.multimodal.processors.base_processor.BaseMultimodalProcessor.process_mm_data_async",
    "sglang.srt.runtime_context.RuntimeContext.override",
    "sglang.srt.utils.set_random_seed",
    # SGLang only logs a hook that it could not install. One that it did install has `__wrapped__`.
    f"{HTTP_STARTS}.__wrapped__",
    f"{WARMED_UP}.__wrapped__",
)


def hook(target: str, function: Callable[..., Any]) -> None:
    """Have `function(original, *args, **kwargs)` called in place of `target`."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, function, HookType.AROUND)


def load_plugins() -> None:
    pkgutil.resolve_name("sglang.srt.plugins.load_plugins")()


def parse_flags(flags: list[str]) -> dict[str, Any]:
    """The value that SGLang's parser gives each field for these flags, which name no model."""
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(prog="sglang serve")
    ServerArgs.add_cli_args(parser)
    if "--config" in flags:
        try:
            from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger
        except ImportError:  # before 1.0
            from sglang.srt.server_args_config_parser import ConfigArgumentMerger
        flags = ConfigArgumentMerger(parser).merge_config_with_args(flags)
    return vars(parser.parse_args(["--model-path=any-model", *flags]))


# The process that serves HTTP.


def state() -> Any:
    return sys.modules[_HTTP_MODULE]._global_state


def model_facts() -> tuple[str, bool, bool]:
    """The served name, whether the model generates text, and whether it runs on a CPU."""
    from sglang.srt.runtime_context import get_device

    manager = state().tokenizer_manager
    return manager.served_model_name, bool(manager.is_generation), get_device().device == "cpu"


def wrap_media_processing(wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, *args, **kwargs)` awaited in place of the preparation of media."""
    if processor := state().tokenizer_manager.mm_processor:
        original = processor.process_mm_data_async
        processor.process_mm_data_async = functools.partial(wrapper, original)


def send_order(order: dict[str, Any]) -> None:
    """Queue an order behind the requests sent so far. All ranks get it in the same step."""
    from sglang.srt.managers.io_struct import RpcReqInput

    carrier = RpcReqInput(method=_SENDER, parameters={"order": json.dumps(order)})
    state().tokenizer_manager._dispatch_to_scheduler(carrier)


async def wait_for_schedulers() -> None:
    """Return once every data-parallel group has answered a message that follows our orders."""
    await state().tokenizer_manager.get_internal_state()


def set_frontend_fields(fields: dict[str, Any]) -> None:
    """Change settings where they are enforced, and where /server_info reads them."""
    record = state().tokenizer_manager.server_args
    set_fields(fields)
    if hasattr(record, "override"):
        record.override(_SENDER, **fields)
    else:
        record._resolved_overrides.append((_SENDER, dict(fields)))
    layer = sys.modules[_HTTP_MODULE].app.middleware_stack
    while layer is not None:
        if hasattr(layer, "admin_api_key"):  # before 1.0, the middleware has its own copy
            layer.api_key = fields["api_key"]
            layer.admin_api_key = fields["admin_api_key"]
        layer = getattr(layer, "app", None)


def report(flags: list[str], snapshot: dict[str, Any]) -> None:
    """Put this launch into /server_info."""
    record = state().tokenizer_manager.server_args
    if hasattr(record, "_launch_command"):
        record._launch_command = shlex.join(flags)
    state().scheduler_info["snapshot"] = snapshot


# The scheduler processes.


def in_scheduler() -> bool:
    return _SCHEDULER_MODULE in sys.modules


def order_in(request: Any) -> dict[str, Any] | None:
    if getattr(request, "method", None) != _SENDER:
        return None
    return dict(json.loads(request.parameters["order"]))


def is_idle(scheduler: Any) -> bool:
    return bool(scheduler.is_fully_idle())


def true_on_all_ranks(scheduler: Any, value: bool) -> bool:
    """A collective of the ranks that take their steps together. It does not use the GPU."""
    torch = sys.modules["torch"]
    vote = torch.tensor([int(value)], device="cpu")
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, scheduler.tp_cpu_group)
    return bool(vote.item())


def flush_prefix_cache(scheduler: Any) -> None:
    # Emptying torch's cache as well would make the next request allocate again.
    if not scheduler.flush_cache(empty_cache=False):
        raise RuntimeError("SGLang would not flush its prefix cache")


def evict_oldest(prefix_cache: Any, tokens: int) -> None:
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams

    prefix_cache.evict(EvictParams(num_tokens=tokens))


def like(tensor: Any, array: Any) -> Any:
    """A copy of a NumPy array, with the type and on the device of `tensor`."""
    return sys.modules["torch"].from_numpy(array).to(tensor, copy=True)


def stop_watchdog(scheduler: Any) -> None:
    """The watchdog ends a scheduler that has a batch and takes no step. A step undoes this."""
    scheduler.cur_batch_for_debug = None


def synchronize(scheduler: Any) -> None:
    scheduler.device_module.synchronize()


def set_fields(fields: dict[str, Any]) -> None:
    from sglang.srt.runtime_context import get_context

    get_context().override(_SENDER, **fields)


def set_seed(scheduler: Any, seed: int) -> None:
    from sglang.srt.utils import set_random_seed

    scheduler.random_seed = scheduler.tp_worker.random_seed = seed
    set_random_seed(seed)
