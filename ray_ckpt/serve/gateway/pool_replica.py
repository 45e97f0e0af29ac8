"""A replica of the deployment Pool. It runs the models, as `ray-ckpt serve` does on one node."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import ray
from ray import serve

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.access import Access
from ray_ckpt.gateway.models import Models
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, Message, models_changed
from ray_ckpt.serve import telemetry
from ray_ckpt.serve.gateway.dispatch import ANY_REPLICA
from ray_ckpt.serve.gateway.reports import Report
from ray_ckpt.serve.gateway.revisions import Revision, RevisionId, Revisions
from ray_ckpt.serve.internals import ray_worker

# For each open WebSocket, the function that takes its client's messages.
_inboxes: dict[str, Callable[[Message], object]] = {}


class Sender(msgspec.Struct, frozen=True):
    """The replica of Gateway that makes a call, and its revision of the models file."""

    replica: str
    revision: RevisionId


class WrongReplica(ApiError):
    """The result of a call that Serve has sent to another replica than the one that it named."""


def _wrong_replica() -> WrongReplica:
    return WrongReplica(503, "wrong_replica", "The call reached another replica. Try again.")


class PoolReplica:
    async def __init__(self, deployed: Revision, access: Access) -> None:  # type: ignore[misc]
        telemetry.log_to_serve()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._requests: Counter[tuple[str, str]] = Counter()  # by sender and model
        self._report = Report(self._id)
        self._revisions = Revisions(deployed, lambda config: self._models.apply(config))
        has_key = access.with_keys_from_environment().has_key
        config = self._revisions.current.config
        self._models: Models = Models(config, has_key, ray_worker.roots(), self._id)

    async def call(self, replica: str, sender: Sender, method: str, *args: Any) -> Any:
        """Calls `wake`, or a method of Models, with the latest models file in force.

        An error that is meant for the client is returned, or Serve would log it as our fault.
        """
        if replica != self._id:
            return _wrong_replica()
        await self._catch_up(sender)
        try:
            return await getattr(self if method == "wake" else self._models, method)(*args)
        except (ApiError, CheckpointError) as error:
            return error

    async def wake(self, sender: Sender, name: str) -> Report:
        with self._counted(sender, name), suppress(CheckpointError):  # the pool logs a failure
            await self._models.load(name)
        return self._new_report()

    async def forward(
        self, replica: str, sender: Sender, target: Target, request: Request, wants_report: bool
    ) -> AsyncGenerator[Any, None]:
        """Yields the response's ASGI messages, and then an ApiError if the request has failed.

        If `wants_report`, a Report comes before those. A Serve handle streams only results, so for
        a WebSocket, the very first is the address to which the client's messages are sent.
        """
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox = uuid.uuid4().hex
        request.receive = incoming.get if request.is_websocket else None
        task = asyncio.create_task(self._forward(replica, sender, target, request, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            if request.is_websocket:
                loop = asyncio.get_running_loop()
                _inboxes[inbox] = lambda it: loop.call_soon_threadsafe(incoming.put_nowait, it)
                yield ray.get_runtime_context().current_actor, inbox
            message = await outgoing.get()
            if wants_report:
                yield self._new_report()
            while message:
                yield message
                message = await outgoing.get()
            await task
        except ApiError as error:  # if it were raised, Serve would log it as the replica's fault
            yield error
        finally:
            task.cancel()
            _inboxes.pop(inbox, None)

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._new_report().to_routing_stats()

    async def check_health(self) -> None:
        if not self._models.is_healthy:
            raise RuntimeError("The pool has ended.")
        await self._revisions.try_to_refresh()  # a replica that was starting misses a reload

    async def __del__(self) -> None:
        if models := vars(self).pop("_models", None):
            await models.close()

    async def _forward(
        self, replica: str, sender: Sender, target: Target, request: Request, send: Send
    ) -> None:
        if replica not in (self._id, ANY_REPLICA):  # it would wake its model here for nothing
            raise _wrong_replica()
        await self._catch_up(sender)
        if self._revisions.is_other_reload(sender.revision):  # so the sender's is the older one
            raise models_changed()
        with self._counted(sender, target.model):
            await self._models.forward(target, request, send)

    async def _catch_up(self, sender: Sender) -> None:
        if self._revisions.is_other_reload(sender.revision):
            await self._revisions.refresh()

    @contextmanager
    def _counted(self, sender: Sender, model: str) -> Iterator[None]:
        self._requests[sender.replica, model] += 1
        try:
            yield
        finally:
            self._requests -= Counter([(sender.replica, model)])  # this drops a count of 0

    def _new_report(self) -> Report:
        """An unchanged report keeps its number, so that Serve does not send it out again."""
        requests: dict[str, dict[str, int]] = {}
        for (sender, model), count in self._requests.items():
            requests.setdefault(sender, {})[model] = count
        report = Report(self._id, self._report.number, self._models.outlooks(), requests)
        if report != self._report:
            self._report = msgspec.structs.replace(report, number=report.number + 1)
        return self._report


def put_in_inbox(_actor: object, inbox: str, message: Message) -> None:
    """Runs in the replica of Pool, but not on the event loop of its requests."""
    if put := _inboxes.get(inbox):  # the server may have closed the WebSocket meanwhile
        put(message)
