"""Fills the node cache of every node that may get a deployment's replica, now or when it joins.

Each replica announces its snapshot to an actor on the head node. That actor outlives the replicas,
since a deployment may have none when a node joins. Its tasks inherit its runtime environment, and
with it the store's credentials, so each runtime environment has its own actor.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
import os
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import msgspec
import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gpu import devices
from ray_ckpt.inputs.key.identity import host_facts
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.state import State
from ray_ckpt.store.repository import Repository

if TYPE_CHECKING:  # imported late, since every replica imports this module before it restores
    from ray_ckpt.store.prefetch import Request, Result

log = logging.getLogger("ray_ckpt")

NAMESPACE = "ray-ckpt"
_POLL_SECONDS = 1  # how often to look for new nodes
_PRUNE_SECONDS = 30  # how often to forget deployments that were deleted
_RETRY_SECONDS = 120  # how long to wait after a download that may work next time
_GPU_FACTS = ("NVIDIA driver", "GPU model")
Deployment = tuple[str, str]  # its application's name, and its own


class Wanted(msgspec.Struct, frozen=True):
    """A snapshot to prefetch, and the nodes that can use it."""

    request: Request
    resources: dict[str, float]  # the Ray resources that a replica needs
    host: dict[str, str]  # what a node must share with the one that captured it


def announce(replica: Replica) -> None:
    """Tell the prefetcher of this replica's snapshot. This blocks, so run it on a thread.

    A failure is only logged, since all it does is make a later start slower.
    """
    if not (request := replica.prefetch_request()):
        return
    try:
        replica.wait_published()
        context = serve.get_replica_context()
        runtime = ray.get_runtime_context()
        facts = {name: replica.identity.get(name, "") for name in (*host_facts(), *_GPU_FACTS)}
        wanted = Wanted(request, runtime.get_assigned_resources(), facts)  # type: ignore[no-untyped-call]
        _tell((context.app_name, context.deployment), wanted, str(runtime.runtime_env))
    except CheckpointError:
        pass  # the replica has logged that its upload failed
    except Exception as error:
        log.warning("Other nodes will not prefetch this snapshot: %s", error)


def _tell(deployment: Deployment, wanted: Wanted, environment: str) -> None:
    """Give the deployment to its environment's actor, which is started if there is none."""
    name = f"prefetcher-{hashlib.sha256(environment.encode()).hexdigest()[:16]}"
    actor: Any = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(Prefetcher)
    named = actor.options(name=name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True)
    try:
        ray.get(named.remote().add.remote(deployment, wanted))
    except ray.exceptions.RayActorError:  # the actor was just ending, so this starts another
        ray.get(named.remote().add.remote(deployment, wanted))
    everyone: Any = ray.util.list_named_actors(all_namespaces=True)
    for other in everyone:  # the deployment may have had another environment before
        if other["namespace"] == NAMESPACE and other["name"] != name:
            with suppress(ValueError):
                ray.get_actor(other["name"], NAMESPACE).remove.remote(deployment)


class Prefetcher:
    """The actor. It ends itself when none of its deployments is left."""

    def __init__(self) -> None:
        # A deployment has one snapshot for each kind of node that it runs on.
        self._wanted: dict[Deployment, dict[str, Wanted]] = {}
        self._next_try: dict[tuple[str, str], float] = {}  # by the ids of a node and a snapshot
        self._tasks: set[asyncio.Task[None]] = set()
        self._watcher: asyncio.Task[None] | None = None

    async def add(self, deployment: Deployment, wanted: Wanted) -> None:
        self._wanted.setdefault(deployment, {})[str(wanted.host)] = wanted
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def remove(self, deployment: Deployment) -> None:
        self._wanted.pop(deployment, None)

    async def _watch(self) -> None:
        pruned = time.monotonic()
        while self._wanted:
            try:
                self._start_fills(await asyncio.to_thread(ray.nodes))
                if time.monotonic() - pruned > _PRUNE_SECONDS:
                    pruned = time.monotonic()
                    await self._prune()
            except Exception:
                log.exception("The prefetcher could not look at the cluster, and will try again.")
            await asyncio.sleep(_POLL_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)

    async def _prune(self) -> None:
        known = list(self._wanted)
        applications = (await asyncio.to_thread(serve.status)).applications
        for app, name in known:
            if app not in applications or name not in applications[app].deployments:
                self._wanted.pop((app, name), None)

    def _start_fills(self, nodes: list[dict[str, Any]]) -> None:
        """Start a download for each node and snapshot that needs one."""
        due = {
            (node["NodeID"], wanted.request.id): wanted
            for node in nodes
            for kinds in self._wanted.values()
            for wanted in kinds.values()
            if node["Alive"] and _has(node["Resources"], wanted.resources)
        }
        self._next_try = {pair: self._next_try.get(pair, 0) for pair in due}
        for pair, wanted in due.items():
            if self._next_try[pair] <= time.monotonic():
                self._next_try[pair] = math.inf
                self._tasks.add(task := asyncio.create_task(self._fill(pair[0], wanted)))
                task.add_done_callback(self._tasks.discard)

    async def _fill(self, node: str, wanted: Wanted) -> None:
        try:
            result = await node_task(_fill_if_usable, node).remote(wanted)
            problem = result and result.problem
            is_temporary = result and result.cause == "store"
        except ray.exceptions.RayError as error:
            problem = str(error)
            is_temporary = True
        if problem:
            log.warning("Node %s did not prefetch %s: %s", node[:8], wanted.request.key, problem)
        if is_temporary:
            self._next_try[node, wanted.request.id] = time.monotonic() + _RETRY_SECONDS


def node_task(function: Any, node_id: str, **options: Any) -> Any:
    """Make a Ray task for one node. It asks for no CPU, so it also runs on a full node."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(function)
    return task.options(scheduling_strategy=there, **options)


def _has(resources: dict[str, float], needed: dict[str, float]) -> bool:
    return all(resources.get(name, 0) >= amount for name, amount in needed.items())


def _fill_if_usable(wanted: Wanted) -> Result | None:
    """Runs on a node. Returns None if that node is not of a kind that can restore the snapshot."""
    from ray_ckpt.store.prefetch import fill_cache

    # Ray may hide the GPUs from a task that asked for none.
    gpus = devices.facts({k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"})
    here = host_facts() | gpus
    for name, value in wanted.host.items():
        # A fact may be a list, such as of GPU models. This node must have every item.
        if not {*value.split(", ")} - {""} <= {*here.get(name, "").split(", ")}:
            return None
    result = fill_cache(wanted.request)
    if not result.problem:
        _hash_inputs(wanted.request)
    return result


def _hash_inputs(request: Request) -> None:
    """Hash the snapshot's input files now. On a new node, that takes longer than the restore."""
    from ray_ckpt.inputs.check import hash_ahead

    for snapshot in Repository(request.store, request.storage_options).candidates(request.key):
        with closing(snapshot):
            if snapshot.manifest.id == request.id:
                return hash_ahead(State.of(snapshot.manifest).inputs)
