"""Puts our server behind the engine classes of `ray.serve.llm`. Written against Ray 2.61.

Ray's code for requests, errors and LoRA adapters stays in use. We replace only the objects of vLLM
or SGLang that it calls. Importing Ray's classes takes seconds, so nothing here does so until asked.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import ray

from ray_ckpt.serve.internals.ray_names import find, optional

_SERVE = "ray.llm._internal.serve"
_ENGINE_CLASSES = {
    "vllm": f"{_SERVE}.engines.vllm.vllm_engine:VLLMEngine",
    "sglang": f"{_SERVE}.engines.sglang.sglang_engine:SGLangServer",
}
# For each attribute of Ray's VLLMEngine: the part of vLLM's state that Ray would take it from, and
# the server's route for each method that Ray calls on it.
_VLLM_HANDLERS = {
    "_oai_serving_chat": (
        "openai_serving_chat",
        {"create_chat_completion": "/v1/chat/completions"},
    ),
    "_oai_serving_completion": (
        "openai_serving_completion",
        {"create_completion": "/v1/completions"},
    ),
    "_oai_serving_embedding": ("serving_embedding", {"__call__": "/v1/embeddings"}),
    "_oai_serving_transcription": (
        "openai_serving_transcription",
        {"create_transcription": "/v1/audio/transcriptions"},
    ),
    "_oai_serving_scores": ("serving_scores", {"__call__": "/v1/score"}),
    "_oai_serving_tokenization": (
        "openai_serving_tokenization",
        {"create_tokenize": "/tokenize", "create_detokenize": "/detokenize"},
    ),
}
# The attributes that the constructor of Ray's class must set, if it is built as we expect.
_EXPECTED = {
    "vllm": {*_VLLM_HANDLERS, "_oai_models", "_engine_client"},
    "sglang": {"engine", "_llm_config"},
}

Send = Callable[..., Awaitable[Any]]


class ServerState(Protocol):
    """Reaches the objects in the server's process, by their dotted names."""

    def lacks(self, *names: str) -> list[str]: ...

    async def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> Any: ...


class Answer:
    """A JSON answer of vLLM's server, in both forms in which Ray's code takes one."""

    def __init__(self, body: bytes) -> None:
        self.body = body

    def model_dump(self) -> Any:
        return json.loads(self.body)


class Refused(ValueError):
    """Its argument is the body of an error that vLLM's server gave to a bad request."""


def import_engine(kind: str) -> Any:
    """Return the class that has Ray's code for this server."""
    return find(_ENGINE_CLASSES[kind])


def why_engine_must_be_rays(kind: str, llm_config: Any) -> str | None:
    assigned = import_engine(kind).__init__.__code__.co_names
    if missing := _EXPECTED[kind].difference(assigned):
        return f"ray-ckpt does not know the engine class of Ray {ray.__version__}: {min(missing)}."
    if optional(f"{_SERVE}.constants:RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING"):
        return "RAY_SERVE_LLM_ENABLE_DIRECT_STREAMING needs the engine in the replica's process."
    if kind == "vllm" and os.environ.get("RAYLLM_VLLM_ENGINE_CLS"):
        return "RAYLLM_VLLM_ENGINE_CLS names another engine."
    callback = llm_config.callback_config
    if kind == "vllm" and callback.callback_class is not type(callback)().callback_class:
        return "A restore would skip the callback in callback_config."
    return None


def vllm_engine(llm_config: Any, state: ServerState, sender: Callable[[str], Send]) -> Any:
    """Return Ray's VLLMEngine, as if it had started. `sender` makes the function for a route."""
    engine = import_engine("vllm")(llm_config)
    lacking = state.lacks(*(source for source, _ in _VLLM_HANDLERS.values()))
    for attribute, (source, routes) in _VLLM_HANDLERS.items():
        if source not in lacking:  # otherwise Ray answers that the model cannot do this
            methods = {name: staticmethod(sender(path)) for name, path in routes.items()}
            setattr(engine, attribute, type("Handler", (_Handler,), methods)())
    engine._oai_models = _Adapters(state)
    engine._engine_client = _EngineClient(state)
    engine._running = True
    return engine


class _Handler:
    @staticmethod
    def create_error_response(error: Exception) -> Any:
        if not isinstance(error, Refused):
            raise error
        return find(f"{_SERVE}.core.configs.openai_api_models:ErrorResponse")(**error.args[0])


class _Adapters:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self.lora_requests: set[str] = set()  # the names of those that are loaded

    async def load_lora_adapter(self, request: Any) -> Any:
        models = "openai_serving_models"
        result = await self._state.call_async(f"{models}.load_lora_adapter", request=request)
        # Of two first requests for an adapter, the second gets the error that it is loaded already.
        if await self._state.call_async(f"{models}.lora_requests.__contains__", request.lora_name):
            self.lora_requests.add(request.lora_name)
            return None
        return result


class _EngineClient:
    """Runs each method, such as `check_health` or `reset_prefix_cache`, on the server's engine."""

    def __init__(self, state: ServerState) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Send:
        return functools.partial(self._state.call_async, f"engine_client.{name}")


def with_local_vllm_workers(llm_config: Any) -> Any:
    """Return a config with which Ray's class runs vLLM's workers as the replica's own children.

    Ray's class does that only for a CPU. vLLM still uses the GPUs that the replica has.
    """
    on_cpu = find(f"{_SERVE}.core.configs.accelerators:CPUConfig")()
    config = llm_config.model_copy(update={"accelerator_config": on_cpu, "accelerator_type": None})
    config._engine_config = None  # it was made from the old values
    return config


def give_sglang_engine(server: Any, llm_config: Any, engine: Any) -> None:
    """Set up an SGLangServer of Ray's as its constructor does, but with this engine."""
    server.engine = engine
    server.engine_kwargs = llm_config.engine_kwargs
    server._llm_config = llm_config
    server._is_paused = False
    server._sleeping_tags = set()


@contextmanager
def local_sglang_workers(wanted: bool) -> Iterator[None]:
    """Make Ray's class run SGLang's workers as the replica's own children, and not as actors."""
    if not wanted:
        yield
        return
    module: Any = importlib.import_module("sglang.srt.ray.engine")
    original = module.RayEngine
    module.RayEngine = find("sglang.srt.entrypoints.engine:Engine")
    try:
        yield
    finally:
        module.RayEngine = original
