"""What the shell does for its engine, which has no connection to Ray."""

from __future__ import annotations

import asyncio
import functools
import logging
from typing import Any

import ray
from ray import serve
from ray.util import metrics

from ray_ckpt.engine.link import Call, Handler
from ray_ckpt.engine.wire import Unopened
from ray_ckpt.serve import internals

Target = tuple[str, str, bool]  # deployment, application, and whether to prefer this node

called: set[str] = set()  # the deployments that this replica's engine has called


def handlers() -> dict[str, Handler]:
    every = (log, metric, handle, broadcast, find_deployment, find_app, routing, runtime, sync)
    return {handler.__name__: handler for handler in every}


async def log(_: Call, fields: dict[str, Any], request: dict[str, Any]) -> None:
    internals.enter_request(request)
    logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))


async def metric(_: Call, spec: tuple[Any, ...], value: float, tags: dict[str, str]) -> None:
    record = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}[spec[0]]
    getattr(_metric(spec), record)(value, tags)


@functools.cache
def _metric(spec: tuple[Any, ...]) -> Any:
    kind, name, description, *boundaries, tag_keys = spec
    return getattr(metrics, kind)(name, description, *map(list, boundaries), tag_keys=tag_keys)


async def handle(
    call: Call, target: Target, options: dict[str, Any], request: Any, args: Any, kwargs: Any
) -> Any:
    internals.enter_request(request)
    args, kwargs = _arguments(args, kwargs)
    response = _handle(target).options(**options).remote(*args, **kwargs)
    try:
        if not options["stream"]:
            return await response
        async for item in response:
            await call.send(item)
    except asyncio.CancelledError:
        response.cancel()
        raise


async def broadcast(
    _: Call, target: Target, options: dict[str, Any], request: Any, args: Any, kwargs: Any
) -> Any:
    internals.enter_request(request)
    args, kwargs = _arguments(args, kwargs)
    response = _handle(target).options(**options).broadcast(options["method_name"], *args, **kwargs)
    return await response.results_async(return_exceptions=True)


@functools.cache
def _handle(target: Target) -> Any:
    called.add(target[0])
    return internals.make_handle(*target)


def _arguments(args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    def value(plain: bool, data: bytes, buffers: Any) -> Any:
        unopened = Unopened(data, buffers)
        return unopened.load() if plain else unopened

    return [value(*arg) for arg in args], {name: value(*arg) for name, arg in kwargs.items()}


async def find_deployment(_: Call, name: str, app: str, must_exist: bool) -> None:
    await asyncio.to_thread(internals.check_deployment, name, app, must_exist)


async def find_app(_: Call, app: str) -> str:
    return (await asyncio.to_thread(serve.get_app_handle, app)).deployment_name


async def routing(_: Call, info: Any) -> None:
    internals.push_routing_info(info)


async def runtime(_: Call, name: str, args: Any) -> Any:
    if name == "get_gpu_ids":
        return ray.get_gpu_ids()
    found = getattr(ray.get_runtime_context(), name)
    return found(*args) if callable(found) else found


async def sync(_: Call) -> None:
    """Its answer shows that the notes before it have been dealt with."""
