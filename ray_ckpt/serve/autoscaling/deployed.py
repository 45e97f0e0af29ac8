"""Refuses a deployment whose YAML gives a policy bad settings.

Serve first hands those settings to our code in its controller, where nothing may raise. A replica
can raise, and that fails the deployment with our message.
"""

import re
from typing import Any

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.autoscaling.config import PACKAGE
from ray_ckpt.serve.autoscaling.headroom import HeadroomPolicy
from ray_ckpt.serve.autoscaling.restore_aware import RestoreAwarePolicy

POLICIES = {policy.__name__: policy for policy in (HeadroomPolicy, RestoreAwarePolicy)}


def refuse_bad_policy() -> None:
    """Raise ConfigError if this deployment's policy has bad settings. Call this in a replica."""
    from ray import serve

    from ray_ckpt.serve.internals import ray_worker

    chosen: Any = getattr(ray_worker.autoscaling_config(), "policy", None)
    path = str(getattr(chosen, "policy_function", ""))
    policy = POLICIES.get(re.split("[.:]", path)[-1]) if path.startswith(PACKAGE) else None
    if policy is None or not (problems := policy.problems(getattr(chosen, "policy_kwargs", {}))):
        return
    # Settings can be changed while an application runs. Failing its later replicas would turn a
    # typing error into an outage, so then the controller's log entry has to do.
    application = serve.status().applications.get(serve.get_replica_context().app_name)
    if application is None or application.status not in ("RUNNING", "UNHEALTHY"):
        raise ConfigError(" ".join(problems))
