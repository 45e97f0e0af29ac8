"""The route /v1/models, which wakes no model."""

import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.catalog import Catalog, unknown_model
from ray_ckpt.gateway.responses import Message
from ray_ckpt.gateway.visit import Visit


class ModelCards:
    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog
        self._created = int(time.time())

    async def respond(self, visit: Visit) -> list[Message]:
        responses.require_method("GET", visit.request.method)
        is_anthropic = b"anthropic-version" in visit.headers
        names = await self._catalog.names()
        wanted = unquote(visit.request.path.removeprefix("/v1/models").strip("/"))
        own_fields = await self._backend.cards()
        cards = []
        for name in [wanted] if wanted else names:
            target = self._catalog.find_known(name)
            if not (target and visit.caller.may_use(target.model)):
                continue
            if target.adapter and not self._catalog.knows_adapter(target):
                continue
            card: dict[str, Any] = {"id": name, "object": "model", "created": self._created}
            card["owned_by"] = "ray-ckpt"
            if target.adapter:
                card["parent"] = target.model
            if is_anthropic:
                created = datetime.fromtimestamp(self._created, UTC)
                card |= {"type": "model", "display_name": name, "created_at": created}
            cards.append(card | own_fields.get(target.model, {}).get(target.adapter or name, {}))
        if wanted and not cards:
            raise unknown_model(wanted)
        if wanted:
            return responses.json(cards[0])
        paging = {"has_more": False} if is_anthropic else {}
        return responses.json({"object": "list", "data": cards, **paging})
