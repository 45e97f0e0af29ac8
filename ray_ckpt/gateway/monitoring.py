"""Answers health checks and metrics scrapes. None of them wakes a model."""

from ray_ckpt.gateway import metrics, responses, routes
from ray_ckpt.gateway.access import Caller
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.responses import ApiError, Message


class Monitoring:
    def __init__(self, backend: Backend, counts: metrics.RequestCounts) -> None:
        self._backend = backend
        self._counts = counts

    def health(self, method: str) -> list[Message]:
        responses.require_method("GET", method)
        if not self._backend.is_healthy:
            raise ApiError(503, "closed", "The pool has ended. See the log.")
        return responses.json({"status": "ok"})

    async def metrics(self, method: str, caller: Caller) -> list[Message]:
        responses.require_method("GET", method)
        rows = [row for row in await self._backend.status() if caller.may_use(row.name)]
        only_key = None if caller.sees_all_keys else caller.name
        return responses.whole(metrics.render(rows) + self._counts.render(only_key), metrics.TYPE)

    async def in_place_of(self, model: str, path: str) -> list[Message]:
        """The answer to a monitoring request for a model that is not awake."""
        rows = [row for row in await self._backend.status() if row.name == model]
        if path.rstrip("/") == "/metrics":
            return responses.whole(metrics.render(rows), metrics.TYPE)
        if path.rstrip("/") not in routes.HEALTH_CHECKS:
            raise responses.not_awake()
        if all(row.failing or row.needs_restart for row in rows):
            raise ApiError(503, "unavailable", f"The model {model} has failed. /status says more.")
        return responses.json({"status": rows[0].state})
