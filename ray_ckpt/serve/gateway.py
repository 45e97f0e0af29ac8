"""`ray-ckpt serve` as a Ray Serve application: an ingress, and replicas with a pool each."""

import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from ray import serve
from starlette.types import Receive, Scope, Send

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.app import App
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.models import Models
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.status import Status
from ray_ckpt.serve import telemetry
from ray_ckpt.serve.internals import proxy_address, ray_worker

__all__ = ["build"]

log = logging.getLogger("ray_ckpt")
# Requests wait in the pool, which has its own limit and must see them to serve them together.
_ONGOING = 4096
_DRAIN_SECONDS = 20  # Serve's own default
_SETTINGS = ("file", "pool", "allow_unauthenticated")


def build(args: Mapping[str, Any]) -> Any:
    """`file` is the file of models. `pool` has more options for the deployment Pool."""
    if unknown := sorted(map(str, args.keys() - set(_SETTINGS))):
        raise ConfigError(f"There is no setting {unknown[0]}. They are: {', '.join(_SETTINGS)}.")
    if not isinstance(args.get("file"), str) or not isinstance(args.get("pool", {}), Mapping):
        raise ConfigError("Give `file`, the path of a file of models, and `pool` as a mapping.")
    is_open = args.get("allow_unauthenticated", False)
    if is_open not in (True, False, "true", "false"):  # `serve run` passes text
        raise ConfigError("allow_unauthenticated must be true or false.")
    models = config.read(args["file"])
    # A key that is set only where the application is deployed from must guard it too.
    access = Access(allows_unauthenticated=is_open in (True, "true")).with_keys_from_environment()
    commands = [spec for spec in models.servers.values() if spec.kind == "command"]
    gpus = max(spec.gpus for spec in models.servers.values())
    pool: Any = serve.deployment(
        name="Pool",
        max_ongoing_requests=_ONGOING,
        ray_actor_options={"num_gpus": gpus},
        # Serve kills a replica after this time, and sleeping commands are stopped in turn.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS + sum(it.stop_timeout for it in commands),
    )(_Pool)
    ingress: Any = serve.deployment(
        name="Gateway", max_ongoing_requests=_ONGOING, ray_actor_options={"num_cpus": 0}
    )(_Ingress)
    return ingress.bind(models, access, pool.options(**args.get("pool", {})).bind(models, access))


class _Pool:
    async def __init__(self, models: Config, access: Access) -> None:  # type: ignore[misc]
        telemetry.log_to_serve()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._advertised: list[str] = []
        is_guarded = access.with_keys_from_environment().has_key
        roots = ray_worker.roots()
        self._models = Models(models, is_guarded, roots, self._advertise, is_only_copy=False)

    async def adapters(self) -> AdaptersByModel:
        return await self._models.adapters()

    async def restart(self, name: str) -> None:
        await self._models.restart(name)

    async def forward(self, target: Target, request: Request) -> AsyncGenerator[Message, None]:
        async with aclosing(self._models.forward(target, request)) as messages:
            async for message in messages:
                yield message

    async def status(self) -> list[Status]:
        rows = await self._models.status()
        for row in rows:
            row.replica = self._id
        return rows

    async def check_health(self) -> None:
        if not self._models.is_healthy:
            raise RuntimeError("The pool has ended.")

    async def __del__(self) -> None:
        if models := vars(self).pop("_models", None):
            await models.close()

    def _advertise(self, names: list[str]) -> None:
        """@serve.multiplexed would evict by its own order, and knows nothing of memory or pins."""
        if names != self._advertised:
            try:
                ray_worker.advertise_models(names)
                self._advertised = names
            except Exception as error:  # the controller may be restarting
                log.warning("Serve was not told which models are awake: %r", error)


class _Replicas:
    """The pools, as the routes see them."""

    is_healthy = True

    def __init__(self, models: Config, handle: Any) -> None:
        self.config, self._handle = models, handle
        self._forward = {
            name: handle.options(method_name="forward", multiplexed_model_id=name, stream=True)
            for name in models.servers
        }

    async def status(self) -> list[Status]:
        answers = await self._handle.broadcast("status").results_async(return_exceptions=True)
        return [row for rows in answers if isinstance(rows, list) for row in rows]

    async def adapters(self) -> AdaptersByModel:
        answers = await self._handle.broadcast("adapters").results_async(return_exceptions=True)
        found: AdaptersByModel = {}
        for answer in answers:
            for model, names in answer.items() if isinstance(answer, dict) else ():
                found[model] = sorted({*found.get(model, ()), *names})
        return found

    async def restart(self, name: str) -> None:
        await self._handle.broadcast("restart", name).results_async()

    async def forward(self, target: Target, request: Request) -> AsyncGenerator[Message, None]:
        name = target.model
        if request.adapter_call and serve.get_replica_context().world_size > 1:
            why = (
                "Each replica of the deployment Gateway has its own record of adapters. Run one "
                "replica of it, or put the adapter in the file of models."
            )
            raise ApiError(409, "change_not_supported", why)
        if request.rest:  # a handle takes no stream
            request.head += b"".join([data async for data in request.rest])
            request.rest = None
        response, has_begun = self._forward[name].remote(target, request), False
        try:
            async for message in response:
                has_begun = True
                yield message
        except Exception as error:
            log.warning("A request for %s failed: %r", name, error)
            why = f"The replica that was to serve {name} failed ({type(error).__name__})."
            for message in [] if has_begun else ApiError(503, "engine_died", why).messages():
                yield message
        except BaseException:
            response.cancel()
            raise


class _Routes:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        else:
            ingress: Any = serve.get_replica_context().servable_object
            await ingress.routes(scope, receive, send)


@serve.ingress(_Routes())
class _Ingress:
    def __init__(self, models: Config, access: Access, pool: Any) -> None:
        telemetry.log_to_serve()
        access = access.with_keys_from_environment()
        access.check_addresses(proxy_address.hosts(), "the argument `allow_unauthenticated: true`")
        self.routes = App(_Replicas(models, pool), access)
