"""The routes with which an operator watches and steers the models."""

import logging
from urllib.parse import unquote

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.gateway import responses
from ray_ckpt.gateway.access import ADMIN_VARIABLE, Caller, Role, require_admin
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.catalog import Catalog
from ray_ckpt.gateway.proxy.client_side import ClientSide
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.status import Status

log = logging.getLogger("ray_ckpt")

NOT_RELOADED = "Not reloaded, and the models stay as they were:"
_RELOAD = "/admin/reload"
_RESTART = "/admin/restart/"
ROUTES = f"{_RELOAD}, {_RESTART}NAME, /status"


def is_route(path: str) -> bool:
    return path in (_RELOAD, "/status") or path.startswith(_RESTART)


class Operations:
    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog

    async def respond(self, request: Request, client: ClientSide, caller: Caller) -> None:
        role = caller.role
        method, path = request.method, request.path
        if path == _RELOAD:
            response = await self._reload(method, role)
        elif path.startswith(_RESTART):
            response = await self._restart(method, unquote(path.removeprefix(_RESTART)), role)
        elif method in ("GET", "HEAD"):
            response = responses.json({"models": await self._status(caller)})
        else:
            raise ApiError(405, "method_not_allowed", "Use GET.", [(b"allow", b"GET, HEAD")])
        for part in response:
            await client.send(part)

    async def _status(self, caller: Caller) -> list[Status]:
        rows = [row for row in await self._backend.status() if caller.may_use(row.name)]
        for row in rows:
            if row.problem and caller.role != "admin":  # it may quote the server's output
                row.problem = f"See the gateway's log, or ask with its {ADMIN_VARIABLE}."
        return rows

    async def _reload(self, method: str, role: Role) -> list[Message]:
        _require_post(method)
        require_admin(role, "Reloading the models file needs the administrator's key.")
        try:
            await self._backend.reload()
        except ConfigError as error:
            log.error("%s %s", NOT_RELOADED, error)
            raise ApiError(400, "invalid_models_file", f"{NOT_RELOADED} {error}") from None
        return responses.json({"models": list(self._backend.config.servers), "status": "reloaded"})

    async def _restart(self, method: str, name: str, role: Role) -> list[Message]:
        _require_post(method)
        require_admin(role, "Restarting a model needs the administrator's key.")
        model = self._catalog.find_server(name).model
        try:
            await self._backend.restart(model)
        except CheckpointError as error:
            raise ApiError.of(error, model, role == "admin") from None
        return responses.json({"model": model, "status": "restarting"})


def _require_post(method: str) -> None:
    if method != "POST":
        raise ApiError(405, "method_not_allowed", "Use POST.", [(b"allow", b"POST")])
