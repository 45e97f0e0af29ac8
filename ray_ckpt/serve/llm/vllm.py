"""`server_cls` for vLLM."""

import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import aiohttp
import pydantic_core
from ray.serve import llm

from ray_ckpt.errors import EngineDied
from ray_ckpt.serve.internals import ray_llm
from ray_ckpt.serve.llm.client import Client, events
from ray_ckpt.serve.llm.environment import ImportEffects
from ray_ckpt.serve.llm.replica import LLMReplica

__all__ = ["LLMServer"]

# These describe the client's connection to Ray's ingress, and not ours to the server.
_NOT_PASSED_ON = (
    *("host", "authorization", "connection", "keep-alive", "upgrade", "te", "expect"),
    *("content-length", "content-type", "content-encoding", "transfer-encoding", "accept-encoding"),
)

ray_llm.import_engine("vllm")


class LLMServer(LLMReplica, llm.LLMServer):  # type: ignore[misc]
    """Ray's `LLMServer`, with vLLM restored from a snapshot. See docs/ray-llm.md."""

    kind = "vllm"
    import_effects = ImportEffects()
    our_module = __name__

    _restored_engine: Any = None

    async def __init__(self, llm_config: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        if kwargs.get("engine_cls"):
            raise TypeError("ray-ckpt's LLMServer takes no engine_cls. Use Ray's own class for it.")
        rays_init: Any = super().__init__

        async def use_server(client: Client) -> None:
            self._restored_engine = ray_llm.vllm_engine(
                llm_config, client, lambda path: _Endpoint(client, path).send
            )
            await rays_init(llm_config, **kwargs)

        async def use_rays_engine(has_gpus: bool) -> None:
            config = ray_llm.with_local_vllm_workers(llm_config) if has_gpus else llm_config
            await rays_init(config, **kwargs)

        await self._start(llm_config, use_server, use_rays_engine)

    async def start(self) -> None:
        if self._restored_engine:
            self.engine = self._restored_engine
        else:
            await super().start()  # type: ignore[no-untyped-call]


class _Endpoint:
    """One of the server's routes, in place of the object that handles it in vLLM."""

    def __init__(self, client: Client, path: str) -> None:
        self._client = client
        self._path = path

    async def send(self, *args: Any, raw_request: Any = None) -> Any:
        """Takes a request, with the audio before it if it is a transcription."""
        *audio, request = args
        given: Mapping[str, str] = raw_request.headers if raw_request else {}
        headers = {name: value for name, value in given.items() if name not in _NOT_PASSED_ON}
        body = _as_form(request, audio[0]) if audio else _as_json(request)
        response = await self._client.post(self._path, body, headers)
        if response.content_type == "text/event-stream":
            return _stream(response)
        async with response:
            answer = await response.read()
        if response.status >= 500:
            raise EngineDied(f"vLLM answered {response.status}: {answer[:500]!r}")
        if response.status >= 400:
            raise ray_llm.Refused(json.loads(answer))
        return ray_llm.Answer(answer)


async def _stream(response: aiohttp.ClientResponse) -> AsyncGenerator[str, None]:
    async with aclosing(events(response)) as stream:
        async for event in stream:
            yield event.decode()


def _as_json(request: Any) -> bytes:
    """Write only the fields that were set, because vLLM takes the others from the model's files."""
    fields = request.model_dump(by_alias=True, exclude_unset=True, exclude={"messages"})
    if hasattr(request, "messages"):
        fields["messages"] = request.messages  # a dump would lose keys that their types do not list
    return pydantic_core.to_json(fields, by_alias=True)


def _as_form(request: Any, audio: bytes) -> aiohttp.FormData:
    form = aiohttp.FormData()
    form.add_field("file", audio, filename=request.file.filename or "audio")
    fields = request.model_dump(
        by_alias=True, exclude_unset=True, exclude_none=True, exclude={"file"}
    )
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            form.add_field(name, item if isinstance(item, str) else json.dumps(item))
    return form
