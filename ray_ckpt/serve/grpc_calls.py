"""Carries a gRPC request between a @checkpointable replica and its engine, as one remote call.

The user's method may change its `grpc_context` in the engine. So each message from the engine has a
kind, a value and the context's current state.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve import grpc_util

from ray_ckpt.errors import EngineDied
from ray_ckpt.rpc.link import Call, CallEnded

STATE = "state"  # the message only updates the context
GENERATOR = "generator"  # the method returned a generator, whose items follow
ITEM = "item"
_InputStream: Any = getattr(grpc_util, "gRPCInputStream", ())  # older Ray releases lack it


def is_direct(args: tuple[Any, ...]) -> bool:
    """Whether these arguments are those of a gRPC request itself.

    A handle call that is made while serving gRPC has a `grpc_context` too, but other arguments.
    """
    return len(args) == 1 and (is_stream(args[0]) or hasattr(args[0], "SerializeToString"))


def is_stream(request: object) -> bool:
    return isinstance(request, _InputStream)


async def forward(call: Call, context: Any, request: Any) -> Any:
    """Runs in the Serve replica. Returns the method's result, or a generator of its items."""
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
    """Send the client's messages to the engine, and then None and whether it cancelled."""
    with contextlib.suppress(CallEnded, EngineDied):
        try:
            async for message in stream:
                await call.send((message, False))
        # Serve's proxy has died
        except Exception:
            stream.cancel()
        await call.send((None, stream.is_cancelled()))


def input_stream(call: Call) -> Any:
    """Runs in the engine, and returns the stream of requests for the user's method."""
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
