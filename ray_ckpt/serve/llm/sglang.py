"""`server_cls` for SGLang."""

import functools
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec
import ray.serve.llm  # noqa: F401  (a replica's arguments need it, so a spare worker imports it)
from ray import serve

from ray_ckpt.serve.internals import ray_llm
from ray_ckpt.serve.llm.client import Client, events
from ray_ckpt.serve.llm.environment import ImportEffects
from ray_ckpt.serve.llm.replica import LLMReplica

__all__ = ["SGLangServer"]

_RaysClass: Any = ray_llm.import_engine("sglang")


class SGLangServer(LLMReplica, _RaysClass):  # type: ignore[misc]
    """Ray's `SGLangServer`, with SGLang restored from a snapshot. See docs/ray-llm.md."""

    kind = "sglang"
    import_effects = ImportEffects()
    our_module = __name__

    async def __init__(self, llm_config: Any) -> None:  # type: ignore[misc]
        rays_init = super().__init__

        async def use_server(client: Client) -> None:
            ray_llm.give_sglang_engine(self, llm_config, _Engine(client))

        async def use_rays_engine(has_gpus: bool) -> None:
            with ray_llm.local_sglang_workers(has_gpus):
                rays_init(llm_config)

        await self._start(llm_config, use_server, use_rays_engine)

    def _metric_tags(self) -> dict[str, str]:
        here = serve.get_replica_context()
        names = {"application": here.app_name, "deployment": here.deployment}
        return {**super()._metric_tags(), **names, "replica": here.replica_id.unique_id}


class _Engine:
    """The part of SGLang's `Engine` that Ray's class uses."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.tokenizer_manager = _TokenizerManager(client)

    @functools.cached_property
    def server_args(self) -> SimpleNamespace:
        length = self._client.read("tokenizer_manager.server_args.context_length")
        return SimpleNamespace(context_length=length)

    async def async_generate(self, prompt: Any, **fields: Any) -> Any:
        response = await self._post("/generate", {"text": prompt, **fields})
        return _stream(response) if fields.get("stream") else _decoded(await response.read())

    async def async_encode(self, prompt: Any, **fields: Any) -> Any:
        response = await self._post("/encode", {"text": prompt, **fields})
        return _decoded(await response.read())

    async def _post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        response = await self._client.post(path, json.dumps(body).encode())
        if response.status != 200:
            raise ValueError(f"SGLang answered {response.status}: {await response.text()}")
        return response


class _TokenizerManager:
    """Its other methods, such as `flush_cache`, run in the server."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @functools.cached_property
    def tokenizer(self) -> "_Tokenizer | None":
        is_missing = self._client.lacks("tokenizer_manager.tokenizer")
        return None if is_missing else _Tokenizer(self._client)

    @functools.cached_property
    def context_len(self) -> int | None:
        """SGLang 1.0 lacks this attribute, and Ray's class then looks at `server_args`."""
        name = "tokenizer_manager.context_len"
        return None if self._client.lacks(name) else int(self._client.read(name))

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._client.call_async, f"tokenizer_manager.{name}")


class _Tokenizer:
    """The server's tokenizer. The node need not have its files, so the replica cannot load it."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._client.call, f"tokenizer_manager.tokenizer.{name}")


async def _stream(response: aiohttp.ClientResponse) -> AsyncGenerator[Any, None]:
    async with aclosing(events(response)) as stream:
        async for event in stream:
            data = event.removeprefix(b"data:").strip()
            if event.startswith(b"data:") and data != b"[DONE]":
                yield _decoded(data)


def _decoded(data: bytes) -> Any:
    """The server reports as an error what its `Engine` raises as a ValueError."""
    result = msgspec.json.decode(data)
    if isinstance(result, dict) and "error" in result:
        raise ValueError(result["error"])
    return result
