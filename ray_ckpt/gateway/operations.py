"""The routes with which an operator watches and steers the models."""

import logging
from typing import Annotated
from urllib.parse import parse_qsl, unquote

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.gateway import responses
from ray_ckpt.gateway.access import Caller, require_admin
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.catalog import Catalog
from ray_ckpt.gateway.output import Cursor
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message

log = logging.getLogger("ray_ckpt")

NOT_RELOADED = "Not reloaded, and the models stay as they were:"
ROUTES = "/status, /admin/reload and /admin/load|unload|restart|logs/NAME"
_HIDDEN = "The gateway's log says why. The administrator's key shows it here."


class _Query(msgspec.Struct):
    timeline: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0  # for how many seconds
    after: str = "{}"  # the `cursor` of an earlier answer


def is_route(path: str) -> bool:
    verb = path.removeprefix("/admin/").partition("/")[0]
    has_name = path.startswith(f"/admin/{verb}/") and verb in ("load", "unload", "restart", "logs")
    return has_name or path in ("/admin/reload", "/status")


class Operations:
    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog

    async def respond(self, request: Request, caller: Caller) -> list[Message]:
        verb, _, name = request.path.removeprefix("/admin").removeprefix("/").partition("/")
        responses.require_method("GET" if verb in ("status", "logs") else "POST", request.method)
        try:
            query = msgspec.convert(dict(parse_qsl(request.query)), _Query, strict=False)
            cursor = msgspec.json.decode(query.after, type=Cursor)
        except ValueError as error:
            raise ApiError(400, "invalid_query", f"The query is not valid: {error}") from None
        if verb == "status":
            return responses.json(await self._status(caller, query.timeline))
        require_admin(caller, f"/admin/{verb} needs the administrator's key.")
        if verb == "reload":
            return responses.json(await self._reload(caller))
        model = self._catalog.find_server(unquote(name)).model
        try:
            if verb == "logs":
                return responses.json(await self._logs(model, cursor, caller))
            action, status = {
                "load": (self._backend.load, "awake"),
                "unload": (self._backend.unload, "unloaded"),
                "restart": (self._backend.restart, "restarting"),
            }[verb]
            await action(model)
        except CheckpointError as error:
            raise ApiError.of(error, model, caller.sees_output) from None
        log.info("%s of %s was asked for by %s.", verb, model, caller.name or "this machine")
        return responses.json({"model": model, "status": status})

    async def _status(self, caller: Caller, timeline_seconds: float) -> dict[str, object]:
        nodes = await self._backend.nodes(timeline_seconds)
        rows = [row for row in await self._backend.status() if caller.may_use(row.name)]
        if not caller.sees_output:  # these may quote a server's output
            for row in rows:
                row.problem = row.problem and _HIDDEN
                row.reason = row.reason and _HIDDEN
                row.not_replaced = row.not_replaced and _HIDDEN
        for node in nodes:
            node.timeline = {name: it for name, it in node.timeline.items() if caller.may_use(name)}
        you = {
            "key": caller.name,
            "may_administer": caller.may_administer,
            "may_read_logs": caller.sees_output,
        }
        return {"models": rows, "nodes": nodes, "caller": you}

    async def _reload(self, caller: Caller) -> dict[str, object]:
        try:
            failures = await self._backend.reload()
        except ConfigError as error:
            log.error("%s %s", NOT_RELOADED, error)
            raise ApiError(400, "invalid_models_file", f"{NOT_RELOADED} {error}") from None
        if failures:
            reasons = " ".join(failures.values()) if caller.sees_output else _HIDDEN
            message = (
                f"The file is in force, but the previous version of {', '.join(failures)} goes on "
                f"serving, because the new one has failed. {reasons}"
            )
            raise ApiError(409, "not_replaced", message)
        return {"models": list(self._backend.config.servers), "status": "reloaded"}

    async def _logs(self, model: str, cursor: Cursor, caller: Caller) -> dict[str, str]:
        if not caller.sees_output:
            message = (
                "A server's output may contain secrets. Only the gateway's own user may read it, "
                "or whoever sends the administrator's key."
            )
            raise ApiError(403, "admin_key_required", message)
        excerpt = await self._backend.output(model, cursor)
        return {"text": excerpt.text, "cursor": msgspec.json.encode(excerpt.cursor).decode()}
