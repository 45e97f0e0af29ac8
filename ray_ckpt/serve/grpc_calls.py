"""A gRPC request, carried by one call.

The method changes its `grpc_context` in the engine, so each answer brings the context's state.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve import grpc_util

from ray_ckpt.errors import EngineDied
from ray_ckpt.rpc.link import Call, CallEnded

STATE, ITEM, GENERATOR = "state", "item", "generator"
_InputStream: Any = getattr(grpc_util, "gRPCInputStream", ())  # not in every Ray


def is_direct(args: tuple[Any, ...]) -> bool:
    """A handle call made while serving gRPC has the context too, but any arguments."""
    return len(args) == 1 and (
        isinstance(args[0], _InputStream) or hasattr(args[0], "SerializeToString")
    )


def is_stream(request: object) -> bool:
    return isinstance(request, _InputStream)


async def forward(call: Call, context: Any, request: Any) -> Any:
    """The shell's half."""
    answers = _answers(call, context, request if is_stream(request) else None)
    kind, first = await anext(answers)
    if kind == GENERATOR:
        return _items(answers)
    await answers.aclose()
    return first


async def _answers(call: Call, context: Any, stream: Any) -> AsyncGenerator[tuple[str, Any], None]:
    uploading = asyncio.create_task(_upload(call, stream)) if stream else None
    try:
        while not (message := await call.receive()).last:
            kind, value, state = message.value()
            vars(context).update(state)
            if kind != STATE:
                yield kind, value
        yield STATE, message.value()
    finally:
        call.cancel()
        if uploading:
            uploading.cancel()


async def _items(answers: AsyncGenerator[tuple[str, Any], None]) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(answers):
        async for kind, value in answers:
            if kind == ITEM:
                yield value


async def _upload(call: Call, stream: Any) -> None:
    with contextlib.suppress(CallEnded, EngineDied):
        try:
            async for message in stream:
                await call.send((message, False))
        except Exception:  # the proxy is gone
            stream.cancel()
        await call.send((None, stream.is_cancelled()))


def input_stream(call: Call) -> Any:
    """The engine's half of a stream of requests."""
    cancelled = asyncio.Event()

    async def messages() -> AsyncGenerator[Any, None]:
        while True:
            message, was_cancelled = (await call.receive()).value()
            if was_cancelled:
                cancelled.set()
            if message is None:
                return
            yield message

    return _InputStream(messages(), cancel_event=cancelled)
