"""Gives the replica the GPUs that Ray's class reserves for its workers.

Ray's classes reserve GPUs in the bundles of a placement group, and start an actor for each rank
there. Our ranks are child processes of the replica, so its own actor must have those GPUs.
"""

from collections import Counter
from typing import Any

from ray_ckpt.workloads.server.errors import Declined


def with_gpus_in_replica(options: dict[str, Any]) -> dict[str, Any]:
    """Return Ray's deployment options, changed so that they reserve the same resources."""
    bundles = options.get("placement_group_bundles")
    if not bundles or any(bundle.get("TPU") for bundle in bundles):
        raise Declined("Snapshots work only on NVIDIA GPUs and on CPUs.")
    # Joining bundles that may be on several nodes could ask for more than any one node has.
    if len(bundles) > 1 and options.get("placement_group_strategy") != "STRICT_PACK":
        raise Declined(
            "Its placement group may spread the model over several nodes.",
            fix="If one node has enough GPUs, use the strategy STRICT_PACK in "
            "placement_group_config.",
        )
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    actor = {**options["ray_actor_options"], "num_gpus": total["GPU"]}
    return {**options, "placement_group_bundles": [dict(total)], "ray_actor_options": actor}
