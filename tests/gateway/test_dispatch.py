"""How a replica of Gateway keeps requests waiting while a further copy of their model wakes."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from ray_ckpt.pool.spread import Outlook
from ray_ckpt.serve.gateway import dispatch, reports
from ray_ckpt.serve.gateway.reports import Report

AWAKE = {"m": Outlook(state="awake")}


class Scene:
    """The model `m` is awake on x and stopped on y, and one request makes it busy."""

    def __init__(self, monkeypatch):
        self.sent = {"x": Report("x", 1, AWAKE), "y": Report("y", 1)}
        monkeypatch.setattr(reports, "routing_stats", self.routing_stats)
        self.wakes = []
        self.outcome = asyncio.Queue()
        self.dispatcher = dispatch.Dispatcher("me", self.wake)
        self.open_requests = AsyncExitStack()

    def routing_stats(self):
        return {name: report.to_routing_stats() for name, report in self.sent.items()}

    async def wake(self, replica, model):
        self.wakes.append(replica)
        if isinstance(outcome := await self.outcome.get(), Exception):
            raise outcome
        return outcome

    async def send(self):
        place = await self.open_requests.enter_async_context(self.dispatcher.place("m", 1))
        return place.replica

    async def send_one_too_many(self):
        assert await self.send() == "x"
        waiting = asyncio.create_task(self.send())
        while not self.wakes:
            await asyncio.sleep(0)
        return waiting


@pytest.fixture
def scene(monkeypatch):
    monkeypatch.setattr(dispatch, "WAIT_FOR_COPY_SECONDS", 1000)
    return Scene(monkeypatch)


@pytest.mark.parametrize(
    ("outcome", "replica"),
    [
        (Report("y", 2, AWAKE), "y"),  # the routing stats still say that it is stopped
        (Report("y", 2, {"m": Outlook(is_failing=True)}), "x"),
        (RuntimeError("the replica has died"), "x"),
    ],
)
def test_a_request_goes_to_the_copy_only_if_that_has_woken(scene, outcome, replica):
    async def main():
        waiting = await scene.send_one_too_many()
        scene.outcome.put_nowait(outcome)
        assert (await waiting, scene.wakes) == (replica, ["y"])

    asyncio.run(main())


def test_a_request_stops_waiting_when_the_busy_copy_has_room(scene):
    async def main():
        waiting = await scene.send_one_too_many()
        await scene.open_requests.aclose()
        assert await waiting == "x"

    asyncio.run(main())


def test_a_request_does_not_wait_out_a_slow_start(scene, monkeypatch):
    monkeypatch.setattr(dispatch, "WAIT_FOR_COPY_SECONDS", 0.01)

    async def main():
        waiting = await scene.send_one_too_many()
        assert (await waiting, await scene.send(), scene.wakes) == ("x", "x", ["y"])

    asyncio.run(main())


@pytest.mark.parametrize(("sender", "replica"), [("another", "y"), ("me", "x")])
def test_only_the_reported_requests_of_other_gateways_are_added(scene, sender, replica):
    scene.sent["x"] = Report("x", 2, AWAKE, {sender: {"m": 9}})
    scene.outcome.put_nowait(Report("y", 2, AWAKE))

    async def main():
        assert await scene.send() == replica

    asyncio.run(main())
