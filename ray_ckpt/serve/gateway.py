"""`ray-ckpt serve` as a Ray Serve application: an ingress, and replicas with a pool each."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.app import App
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.models import Models
from ray_ckpt.gateway.proxy.request import Receive, Send
from ray_ckpt.gateway.proxy.server_side import run_until_one_ends
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.status import Status
from ray_ckpt.serve import forwarding, telemetry
from ray_ckpt.serve.internals import ray_worker

__all__ = ["build"]

log = logging.getLogger("ray_ckpt")
# Serve's limit on ongoing requests is set high, so that requests wait in the pool and not in Serve.
# The pool has its own limit, and serves all the waiting requests of a model after one wake.
_ONGOING = 4096
_DRAIN_SECONDS = 20  # Serve's own default
_SETTINGS = ("file", "pool", "allow_unauthenticated")

# In a replica of Pool: for each open WebSocket, the function that takes its client's messages.
_inboxes: dict[str, Callable[[Message], object]] = {}


def build(args: Mapping[str, Any]) -> Any:
    """In `args`, `file` is the models file, and `pool` has options for the deployment Pool."""
    if unknown := sorted(map(str, args.keys() - set(_SETTINGS))):
        raise ConfigError(
            f"There is no setting {unknown[0]}.", fix=f"They are: {', '.join(_SETTINGS)}."
        )
    if not isinstance(args.get("file"), str) or not isinstance(args.get("pool", {}), Mapping):
        raise ConfigError("Give `file`, the path of a models file, and `pool` as a mapping.")
    is_open = args.get("allow_unauthenticated", False)
    if is_open not in (True, False, "true", "false"):  # `serve run` passes text
        raise ConfigError("allow_unauthenticated must be true or false.")
    models = config.read(args["file"])
    # Read the API keys here too, since they may be set only on the machine that deploys.
    access = Access(allows_unauthenticated=is_open in (True, "true")).with_keys_from_environment()
    commands = [spec for spec in models.servers.values() if spec.kind == "command"]
    gpus = max(spec.gpus for spec in models.servers.values())
    pool: Any = serve.deployment(
        name="Pool",
        max_ongoing_requests=_ONGOING,
        ray_actor_options={"num_gpus": gpus},
        # Serve kills a replica after this time, and sleeping commands stop one at a time.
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

    async def forward(self, target: Target, request: Request) -> AsyncGenerator[Any, None]:
        """Yields the response's ASGI messages, and then an ApiError if the request has failed.

        A Serve handle streams only results. So for a WebSocket, this first yields the address to
        which `_upload` sends the client's messages.
        """
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox = uuid.uuid4().hex
        request.receive = incoming.get if request.is_websocket else None
        task = asyncio.create_task(self._models.forward(target, request, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            if request.is_websocket:
                loop = asyncio.get_running_loop()
                _inboxes[inbox] = lambda it: loop.call_soon_threadsafe(incoming.put_nowait, it)
                yield ray.get_runtime_context().current_actor, inbox
            while message := await outgoing.get():
                yield message
            await task
        except ApiError as error:  # if it were raised, Serve would log it as the replica's fault
            yield error
        finally:
            task.cancel()
            _inboxes.pop(inbox, None)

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
        """Tells Serve which models are awake here, so that it sends their requests to this replica.

        @serve.multiplexed would do that too, but it evicts models without regard to memory or pins.
        """
        if names != self._advertised:
            try:
                ray_worker.advertise_models(names)
                self._advertised = names
            except Exception as error:  # the controller may be restarting
                log.warning("Serve was not told which models are awake: %r", error)


class _Replicas:
    """The gateway's backend under Serve. It calls the replicas of the deployment Pool."""

    is_healthy = True

    def __init__(self, models: Config, handle: Any) -> None:
        self.config = models
        self._handle = handle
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

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        name = target.model
        if request.adapter_call and serve.get_replica_context().world_size > 1:
            why = (
                "Each replica of the deployment Gateway has its own record of adapters. Run one "
                "replica of it, or put the adapter in the models file."
            )
            raise ApiError(409, "change_not_supported", why)
        if request.rest:  # a Serve handle cannot stream an argument
            request.head += b"".join([data async for data in request.rest])
            request.rest = None
        response = self._forward[name].remote(target, replace(request, receive=None))
        try:
            if request.receive:
                actor, inbox = await anext(response)
                upload = _upload(request.receive, actor, inbox)
                await run_until_one_ends(_download(response, send), upload)
            else:
                await _download(response, send)
        except ApiError:
            raise
        except BaseException as error:
            response.cancel()
            if not isinstance(error, Exception):
                raise
            log.warning("A request for %s failed: %r", name, error)
            why = f"The replica that was to serve {name} failed ({type(error).__name__})."
            raise ApiError(503, "engine_died", why) from None


async def _download(response: Any, send: Send) -> None:
    async for message in response:
        if isinstance(message, ApiError):
            raise message
        await send(message)


async def _upload(receive: Receive, actor: Any, inbox: str) -> None:
    """Sends a client's WebSocket messages to the replica of Pool that has the WebSocket.

    A Serve handle cannot choose the replica, so this calls the replica's Ray actor. Each call is
    awaited before the next, which keeps the messages in order.
    """
    while True:
        await actor.__ray_call__.remote(_put_in_inbox, inbox, await receive())


def _put_in_inbox(_actor: object, inbox: str, message: Message) -> None:
    """Runs in the replica of Pool, but not on the event loop of its requests."""
    if put := _inboxes.get(inbox):  # the server may have closed the WebSocket meanwhile
        put(message)


@forwarding.ingress
class _Ingress:
    def __init__(self, models: Config, access: Access, pool: Any) -> None:
        telemetry.log_to_serve()
        access = access.with_keys_from_environment()
        access.check_addresses(
            ray_worker.proxy_hosts(), "the argument `allow_unauthenticated: true`"
        )
        self.forwarder = App(_Replicas(models, pool), access)
