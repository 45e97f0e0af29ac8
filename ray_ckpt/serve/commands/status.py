"""Asks the replicas of a running Serve cluster how they started."""

import sys
from typing import Any

import msgspec
import ray

from ray_ckpt.serve.commands.shutdown import connected
from ray_ckpt.serve.internals import ray_cluster

_ANSWER_SECONDS = 10


class ReplicaStatus(msgspec.Struct, kw_only=True):
    application: str
    deployment: str
    replica: str
    node: str | None
    state: str  # as Serve reports it
    # None if the replica does not use ray-ckpt, has not started yet, or does not answer.
    origin: str | None = None
    tier: str | None = None
    key: str | None = None
    start_seconds: float | None = None
    saved_seconds: float | None = None  # compared with the cold start that its snapshot records
    cause: str | None = None
    reason: str | None = None


def replicas(address: str | None) -> list[ReplicaStatus]:
    # A nested function is pickled by value, so it also runs in a replica that lacks ray-ckpt.
    def read_start(actor: object) -> Any:
        module = sys.modules.get("ray_ckpt.serve.starts")
        return module.last_start() if module else None

    with connected(address):
        found = []
        asked = {}  # for each pending answer, the status that it will complete
        for application, deployment, details in ray_cluster.replicas():
            status = ReplicaStatus(
                application=application,
                deployment=deployment,
                replica=details["replica_id"],
                node=details.get("node_id"),
                state=str(getattr(details["state"], "value", details["state"])),
            )
            found.append(status)
            if answer := ray_cluster.call_in_replica(details, read_start):
                asked[answer] = status
        if asked:
            for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)[0]:
                _fill_in(asked[answer], answer)
        return found


def _fill_in(status: ReplicaStatus, answer: Any) -> None:
    try:
        info = ray.get(answer)
    except ray.exceptions.RayError:
        return  # the replica has ended since it was listed
    if info:
        for name in ("origin", "tier", "key", "cause", "reason"):
            setattr(status, name, info[name])
        status.start_seconds = info["timings"].get("total")
        if info["origin"] == "restored" and info.get("cold_seconds") is not None:
            status.saved_seconds = info["cold_seconds"] - info["timings"]["total"]
