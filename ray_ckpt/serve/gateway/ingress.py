"""A replica of the deployment Gateway. It answers the HTTP routes, and calls those of Pool."""

import asyncio
import contextvars
import logging
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import msgspec
from msgspec.structs import replace
from ray import serve

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.app import App
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.listing import Cards
from ray_ckpt.gateway.output import Cursor, Excerpt
from ray_ckpt.gateway.proxy.request import Receive, Send
from ray_ckpt.gateway.proxy.server_side import run_until_one_ends
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, ModelsChanged, not_awake
from ray_ckpt.pool.status import NodeStatus, Status
from ray_ckpt.serve import forwarding, telemetry
from ray_ckpt.serve.gateway.dispatch import ANY_REPLICA, Dispatcher, Place
from ray_ckpt.serve.gateway.pool_replica import Sender, WrongReplica, put_in_inbox
from ray_ckpt.serve.gateway.reports import Report
from ray_ckpt.serve.gateway.revisions import Revision, Revisions
from ray_ckpt.serve.gateway.router import PATIENCE_SECONDS
from ray_ckpt.serve.internals import ray_worker

log = logging.getLogger("ray_ckpt")


class PoolSettings(msgspec.Struct, frozen=True):
    gpus: float  # the most that a model can have on a replica
    spread_above: int


@forwarding.ingress
class Ingress:
    def __init__(
        self, deployed: Revision, access: Access, settings: PoolSettings, pool: Any
    ) -> None:
        telemetry.log_to_serve()
        access = access.with_keys_from_environment()
        option = "the argument `allow_unauthenticated: true`"
        access.check_addresses(ray_worker.proxy_hosts(), option, deployed.config.keys)
        self._revisions = Revisions(deployed)
        self.forwarder = App(_Replicas(self._revisions, settings, pool), access)

    async def check_health(self) -> None:
        await self._revisions.try_to_refresh()

    async def __del__(self) -> None:
        if revisions := vars(self).pop("_revisions", None):
            await asyncio.to_thread(revisions.forget_if_deleted)


class _Replicas:
    """The gateway's backend under Serve. It calls the replicas of the deployment Pool."""

    is_healthy = True

    def __init__(self, revisions: Revisions, settings: PoolSettings, handle: Any) -> None:
        self._id = serve.get_replica_context().replica_id.unique_id
        self._revisions = revisions
        self._settings = settings
        self._dispatcher = Dispatcher(self._id, self._wake)
        # The first `options` creates the handle's router, which then learns of the replicas.
        self._call_handle = handle.options(method_name="call")
        self._forward_handle = handle.options(method_name="forward", stream=True)

    @property
    def config(self) -> Config:
        return self._revisions.current.config

    async def status(self) -> list[Status]:
        answers = await self._call_all("status")
        return [row for rows in answers if isinstance(rows, list) for row in rows]

    async def nodes(self, timeline_seconds: float) -> list[NodeStatus]:
        answers = await self._call_all("nodes", timeline_seconds)
        return [node for nodes in answers if isinstance(nodes, list) for node in nodes]

    async def cards(self) -> dict[str, Cards]:
        answers = [it for it in await self._call_all("cards") if isinstance(it, dict)]
        return {model: cards for answer in answers for model, cards in answer.items()}

    async def output(self, name: str, after: Cursor) -> Excerpt:
        answers = await self._call_all("output", name, after)
        parts = [it for it in answers if isinstance(it, Excerpt)]
        cursor = {replica: count for part in parts for replica, count in part.cursor.items()}
        return Excerpt("".join(part.text for part in parts), after | cursor)

    async def adapters(self) -> AdaptersByModel:
        # This runs for /v1/models and for an unknown name, which another replica of Gateway may
        # have added by a reload.
        await self._revisions.try_to_refresh()
        found: AdaptersByModel = {}
        for answer in await self._call_all("adapters"):
            for model, names in answer.items() if isinstance(answer, dict) else ():
                found[model] = sorted({*found.get(model, ()), *names})
        return found

    async def load(self, name: str) -> None:
        """Loads it on the replica that its next request would go to."""
        async with self._dispatcher.place(name, self._settings.spread_above) as place:
            if place.replica == ANY_REPLICA:
                raise ApiError(503, "no_replica", "No replica of Pool is running yet.")
            _raise_first_error([await self._call(place.replica, "load", name)])

    async def unload(self, name: str) -> None:
        _raise_first_error(await self._call_all("unload", name))

    async def restart(self, name: str) -> None:
        _raise_first_error(await self._call_all("restart", name))

    async def reload(self) -> dict[str, str]:
        models = await asyncio.to_thread(config.read_again, self.config)
        for name, spec in models.servers.items():
            if spec.gpus > self._settings.gpus:
                raise ConfigError(
                    f"The model {name} takes {spec.gpus} GPUs, and the replicas of Pool were "
                    f"deployed with {self._settings.gpus:g}.",
                    fix="Deploy the application again.",
                )
        await self._revisions.publish(models)
        answers = await self._call_all("settle")  # any call makes a replica take the new revision
        failures = (answer.items() for answer in answers if isinstance(answer, dict))
        return {name: reason for items in failures for name, reason in items}

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        if request.adapter_call and serve.get_replica_context().world_size > 1:
            why = (
                "Each replica of the deployment Gateway has its own record of adapters. Run one "
                "replica of it, or put the adapter in the models file."
            )
            raise ApiError(409, "change_not_supported", why)
        sender = self._sender()  # before any `await`, while it has the revision that gave `target`
        if request.rest:  # a Serve handle cannot stream an argument
            request.head += b"".join([data async for data in request.rest])
            request.rest = None
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return await self._send(sender, target, request, send, time.monotonic() < deadline)
            except WrongReplica:
                continue
            except ModelsChanged:
                await self._revisions.try_to_refresh()
                raise

    async def _send(
        self, sender: Sender, target: Target, request: Request, send: Send, is_strict: bool
    ) -> None:
        """Unless `is_strict`, another replica than the chosen one may answer."""
        limit = min(self._settings.spread_above, self.config.limits.max_queue)
        placing: AbstractAsyncContextManager[Place]
        if not request.is_monitoring:
            placing = self._dispatcher.place(target.model, limit)
        elif awake_at := self._dispatcher.awake_at(target.model):
            placing = nullcontext(awake_at)
        else:
            raise not_awake()
        async with placing as place:
            handle = self._forward_handle.options(multiplexed_model_id=place.replica)
            required = place.replica if is_strict else ANY_REPLICA
            sent = replace(request, receive=None)
            response = handle.remote(required, sender, target, sent, not place.is_awake)
            await self._relay(response, target.model, request.receive, send)

    async def _relay(self, response: Any, name: str, receive: Receive | None, send: Send) -> None:
        try:
            if receive:
                actor, inbox = await anext(response)
                upload = _upload(receive, actor, inbox)
                await run_until_one_ends(self._download(response, send), upload)
            else:
                await self._download(response, send)
        except ApiError:
            raise
        except BaseException as error:
            response.cancel()
            if not isinstance(error, Exception):
                raise
            log.warning("A request for %s failed: %r", name, error)
            why = f"The replica that was to serve {name} failed ({type(error).__name__})."
            raise ApiError(503, "engine_died", why) from None

    async def _download(self, response: Any, send: Send) -> None:
        async for message in response:
            if isinstance(message, ApiError):
                raise message
            if isinstance(message, Report):
                self._dispatcher.reports.add(message)
            else:
                await send(message)

    async def _wake(self, replica: str, model: str) -> Report | None:
        report: Report | None = await self._call(replica, "wake", self._sender(), model)
        return report

    async def _call_all(self, method: str, *args: Any) -> list[Any]:
        """Returns each replica's result or exception. Ray 2.55 has no `broadcast` for this."""
        calls = [self._call(it, method, *args) for it in self._dispatcher.reports.latest()]
        # Serve tells the calls of one request apart only if each has a context of its own.
        tasks = [asyncio.create_task(call, context=contextvars.Context()) for call in calls]
        return await asyncio.gather(*tasks, return_exceptions=True)

    async def _call(self, replica: str, method: str, *args: Any) -> Any:
        """Returns None if the replica has ended."""
        handle = self._call_handle.options(multiplexed_model_id=replica)
        while replica in self._dispatcher.reports.latest():
            result = await handle.remote(replica, self._sender(), method, *args)
            if not isinstance(result, WrongReplica):
                return result
        return None

    def _sender(self) -> Sender:
        return Sender(self._id, self._revisions.current.id)


def _raise_first_error(answers: list[Any]) -> None:
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer


async def _upload(receive: Receive, actor: Any, inbox: str) -> None:
    """Sends a client's WebSocket messages to the replica of Pool that has the WebSocket.

    Serve would send nothing more to a replica that is draining, so this calls the replica's Ray
    actor. Each call is awaited before the next, which keeps the messages in order.
    """
    while True:
        await actor.__ray_call__.remote(put_in_inbox, inbox, await receive())
