"""What a replica or an actor does with Ray on behalf of its engine, which is not connected."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Iterable
from typing import Any

import ray
from ray.util import metrics

from ray_ckpt.rpc.codec import Unopened
from ray_ckpt.rpc.link import Call
from ray_ckpt.serve.internals import ray_context, ray_worker

Target = tuple[str, str, bool]  # deployment, application, and whether to prefer this node

called: set[str] = set()  # the deployments that this replica's engine has called


def ask_runtime(name: str, args: Any = ()) -> Any:
    """Call a method of Ray's runtime context, or read one of its properties."""
    if name == "get_gpu_ids":
        return ray.get_gpu_ids()
    if name == "data_context":
        return ray.data.DataContext.get_current()
    found = getattr(ray.get_runtime_context(), name)
    return found(*args) if callable(found) else found


def describe_runtime(names: Iterable[str]) -> dict[str, str]:
    """Return these values of `ask_runtime` as facts, which are inputs if initialisation asks."""
    return {name.removeprefix("get_"): str(ask_runtime(name)) for name in names}


class Services:
    """The engine calls these methods through its Bridge. See inside/bridge.py."""

    async def on_log(self, _: Call, fields: dict[str, Any], request: dict[str, Any]) -> None:
        ray_context.enter_request(request)
        logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))

    async def on_metric(
        self, _: Call, spec: tuple[Any, ...], value: float, tags: dict[str, str]
    ) -> None:
        """`spec` has the name of a class of ray.util.metrics, and then its arguments."""
        record = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}[spec[0]]
        getattr(_metric(spec), record)(value, tags)

    async def on_handle(
        self,
        call: Call,
        target: Target,
        options: dict[str, Any],
        request: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Make a call that the user's code made on a DeploymentHandle."""
        ray_context.enter_request(request)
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

    async def on_broadcast(
        self, _: Call, target: Target, options: dict[str, Any], request: Any, args: Any, kwargs: Any
    ) -> Any:
        ray_context.enter_request(request)
        args, kwargs = _arguments(args, kwargs)
        handle = _handle(target).options(**options)
        response = handle.broadcast(options["method_name"], *args, **kwargs)
        return await response.results_async(return_exceptions=True)

    async def on_find_deployment(self, _: Call, name: str, app: str, must_exist: bool) -> None:
        await asyncio.to_thread(ray_worker.check_deployment, name, app, must_exist)

    async def on_find_app(self, _: Call, app: str) -> str:
        from ray import serve  # a plain actor does not need this slow import

        return (await asyncio.to_thread(serve.get_app_handle, app)).deployment_name

    async def on_routing(self, _: Call, info: Any) -> None:
        ray_worker.push_routing_info(info)

    async def on_runtime(self, _: Call, name: str, args: Any) -> Any:
        return ask_runtime(name, args)

    async def on_sync(self, _: Call) -> None:
        """Does nothing. Its answer tells the engine that all earlier messages were handled."""


@functools.cache
def _metric(spec: tuple[Any, ...]) -> Any:
    kind, name, description, *boundaries, tag_keys = spec
    return getattr(metrics, kind)(name, description, *map(list, boundaries), tag_keys=tag_keys)


@functools.cache
def _handle(target: Target) -> Any:
    called.add(target[0])
    return ray_worker.make_handle(*target)


def _arguments(args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Unpack a handle call's arguments. Those that would need an import stay pickled."""

    def value(plain: bool, data: bytes, buffers: Any) -> Any:
        unopened = Unopened(data, buffers)
        return unopened.load() if plain else unopened

    return [value(*arg) for arg in args], {name: value(*arg) for name, arg in kwargs.items()}
