"""How long a request waits for a model that another one keeps from waking."""

import asyncio

import pytest
import yaml

from ray_ckpt.gateway import config, models
from ray_ckpt.gateway.catalog import Catalog
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError
from tests.support.gateway import small


def test_only_a_request_that_a_websocket_blocks_has_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "STALL_SECONDS", 0.01)
    file = {"models": {"a": small("a"), "b": small("b")}, "mode": "off"}
    (tmp_path / "models.yaml").write_text(yaml.dump({**file, "max_awake": 1, "time_slice": 0}))
    settings = config.read(str(tmp_path / "models.yaml"))

    async def scenario(pool):
        catalog = Catalog(lambda: settings, pool.adapters)
        to_server = asyncio.Queue()
        from_server = asyncio.Queue()

        def forward(name, path, replies, **more):
            request = Request(method="GET", path=path, query="", headers=[], length=None, **more)
            return pool.forward(catalog.find_server(name), request, replies.put)

        websocket = asyncio.create_task(
            forward("a", "/v1/realtime", from_server, is_websocket=True, receive=to_server.get)
        )
        # The start takes far longer than the limit.
        assert (await from_server.get())["type"] == "websocket.accept"
        with pytest.raises(ApiError, match="an open WebSocket keeps a model awake") as refused:
            await forward("b", "/state", asyncio.Queue())
        assert (refused.value.status, refused.value.code) == (503, "websocket_open")
        assert [row.queued for row in await pool.status()] == [0, 0]

        await to_server.put({"type": "websocket.receive", "text": "still here"})
        assert (await from_server.get())["text"] == "still here"
        await to_server.put({"type": "websocket.disconnect", "code": 1000})
        await websocket

    async def main():
        pool = models.Models(settings, is_guarded=False)
        try:
            await scenario(pool)
        finally:
            await pool.close()

    asyncio.run(main())
