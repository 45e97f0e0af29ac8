"""Finds what an application would restore, and fills the cache of each node of a Ray cluster."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import CheckpointError
from ray_ckpt.serve.leaving import disconnect
from ray_ckpt.settings import Options
from ray_ckpt.store.checking import Order, Outcome, fill

# What of a runtime environment decides a replica's cache, key and credentials, or brings ray-ckpt.
_SETTINGS = ("env_vars", "pip", "uv")


def order_for(workload: Workload, options: Options) -> Order:
    """For apps.each, whose workers are set up as the replicas are."""
    from ray_ckpt.engine import lookup
    from ray_ckpt.engine.start import Start

    start = Start(workload, options)
    snapshot = lookup.find(start, start.identify()).snapshot
    env = ray.get_runtime_context().runtime_env
    with closing(snapshot):
        return Order(
            store=start.repository.location.url,
            storage_options=options.storage_options,
            key=snapshot.manifest.key,
            id=snapshot.manifest.id,
            runtime_env={name: env[name] for name in _SETTINGS if env.get(name)},
        )


def fill_here(workload: Workload, options: Options) -> Outcome:
    """For apps.each."""
    return fill(order_for(workload, options))


def fill_cluster(orders: Sequence[Order], address: str, resource: str | None) -> list[Outcome]:
    """Every node downloads at once. One that fails does not stop the others."""
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"Cannot reach a Ray cluster at {address!r}: {error}") from None
    try:
        known: Any = ray.nodes
        nodes = [node for node in known() if node["Alive"]]
        nodes = [node for node in nodes if resource is None or node["Resources"].get(resource)]
        if not nodes:
            raise CheckpointError(f"No node of the cluster has the resource {resource!r}.")
        outcomes = []
        for order in orders:
            # It takes no CPU of Ray's, so it runs on a node that is fully booked.
            task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(fill)
            running = [
                task.options(
                    scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                    runtime_env=order.runtime_env,
                ).remote(order)
                for node in nodes
            ]
            outcomes += [_outcome(order, *pair) for pair in zip(nodes, running, strict=True)]
        return outcomes
    finally:
        disconnect()


def _outcome(order: Order, node: dict[str, Any], running: Any) -> Outcome:
    try:
        outcome: Outcome = ray.get(running)
    except ray.exceptions.RayError as error:
        problem = str(error).strip().splitlines()[-1]
        outcome = Outcome(key=order.key, id=order.id, problem=problem, cause="error")
    outcome.node = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
    return outcome
