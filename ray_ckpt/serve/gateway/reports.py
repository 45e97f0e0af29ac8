"""What the replicas of Pool report of their models, and how that reaches a replica of Gateway."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ray_ckpt.pool.spread import Outlook


class Report(msgspec.Struct, frozen=True):
    replica: str
    number: int = 0  # a later report that says something else has a higher number
    outlooks: dict[str, Outlook] = {}
    # For each replica of Gateway, its requests that run or wait here, by model.
    requests: dict[str, dict[str, int]] = {}

    def to_routing_stats(self) -> dict[str, Any]:
        """They pass through Serve's controller, which may lack ray-ckpt, so they are plain data."""
        return {"number": self.number, "json": msgspec.json.encode(self).decode()}


# Gives the routing stats of each running replica of Pool. Serve creates the router that has them,
# and gives us no way to reach it. So the router puts its function here.
routing_stats: Callable[[], Mapping[str, Mapping[str, Any]]] = dict


class Reports:
    """The latest report of each running replica."""

    def __init__(self) -> None:
        self._latest: dict[str, Report] = {}

    def latest(self) -> dict[str, Report]:
        known = self._latest
        self._latest = {}
        for replica, stats in routing_stats().items():
            report = known.get(replica) or Report(replica)
            if stats.get("number", 0) > report.number:
                report = msgspec.json.decode(stats["json"], type=Report)
            self._latest[replica] = report
        return self._latest

    def add(self, report: Report) -> None:
        """Takes a report that came with a response, and so is ahead of the routing stats."""
        known = self._latest.get(report.replica)
        if known is None or report.number > known.number:
            self._latest[report.replica] = report
