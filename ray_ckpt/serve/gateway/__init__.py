"""`ray-ckpt serve` as a Ray Serve application, with the deployments Gateway and Pool.

A request arrives in ingress.py. dispatch.py chooses a replica of Pool from what those have reported
(reports.py), router.py makes Serve send it there, and pool_replica.py runs it. revisions.py brings
a reloaded models file to every replica.
"""

import os
import uuid
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from ray import serve
from ray.serve.config import RequestRouterConfig

from ray_ckpt.errors import ConfigError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.access import Access
from ray_ckpt.serve.gateway.ingress import Ingress, PoolSettings
from ray_ckpt.serve.gateway.pool_replica import PoolReplica
from ray_ckpt.serve.gateway.revisions import Revision, RevisionId
from ray_ckpt.serve.gateway.router import NamedReplicaRouter

__all__ = ["build"]

# Serve's limit on ongoing requests is set high, so that requests wait in the pool and not in Serve.
# The pool has its own limit, and serves all the waiting requests of a model after one wake.
_ONGOING = 4096
_DRAIN_SECONDS = 20  # Serve's own default
_REPORT_SECONDS = 0.5
_SPREAD_ABOVE = 16
_SETTINGS = ("file", "pool", "spread_above", "allow_unauthenticated")


def build(args: Mapping[str, Any]) -> Any:
    """In `args`, `file` is the models file, and `pool` has options for the deployment Pool."""
    if unknown := sorted(map(str, args.keys() - set(_SETTINGS))):
        raise ConfigError(
            f"There is no setting {unknown[0]}.", fix=f"They are: {', '.join(_SETTINGS)}."
        )
    if not isinstance(args.get("file"), str) or not isinstance(args.get("pool", {}), Mapping):
        raise ConfigError("Give `file`, the path of a models file, and `pool` as a mapping.")
    is_open = args.get("allow_unauthenticated", False)
    if is_open not in (True, False, "true", "false"):  # `serve run` passes text
        raise ConfigError("allow_unauthenticated must be true or false.")
    spread_above = _spread_above(args.get("spread_above", _SPREAD_ABOVE))
    models = config.read(os.path.abspath(args["file"]))
    # Read the API keys here too, since they may be set only on the machine that deploys.
    access = Access(allows_unauthenticated=is_open in (True, "true")).with_keys_from_environment()
    commands = [spec for spec in models.servers.values() if spec.kind == "command"]
    gpus = max(spec.gpus for spec in models.servers.values())
    routing: dict[str, Any] = {
        "request_router_class": NamedReplicaRouter,
        "request_routing_stats_period_s": _REPORT_SECONDS,
    }
    pool: Any = serve.deployment(
        name="Pool",
        max_ongoing_requests=_ONGOING,
        ray_actor_options={"num_gpus": gpus},
        # Serve kills a replica after this time, and sleeping commands stop one at a time.
        graceful_shutdown_timeout_s=_DRAIN_SECONDS + sum(it.stop_timeout for it in commands),
        request_router_config=RequestRouterConfig(**routing),
    )(PoolReplica).options(**args.get("pool", {}))
    ingress: Any = serve.deployment(
        name="Gateway", max_ongoing_requests=_ONGOING, ray_actor_options={"num_cpus": 0}
    )(Ingress)
    settings = PoolSettings(max(gpus, pool.ray_actor_options.get("num_gpus") or 0), spread_above)
    deployed = Revision(RevisionId(uuid.uuid4().hex), models)
    return ingress.bind(deployed, access, settings, pool.bind(deployed, access))


def _spread_above(given: object) -> int:
    try:
        count: int = msgspec.convert(given, Annotated[int, msgspec.Meta(ge=1)], strict=False)
    except msgspec.ValidationError:
        raise ConfigError(
            f"spread_above is {given!r}.", fix="Give a number of requests, 1 or more."
        ) from None
    return count
