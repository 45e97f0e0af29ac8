"""Refuse a deployment whose YAML gives a policy bad settings.

Serve first hands those settings to our code in its controller, where nothing may raise. A replica
can raise, which fails the deployment with the message.
"""

from typing import Any

from ray_ckpt.errors import ConfigError


def refuse_bad_policy() -> None:
    """Call from a replica's constructor."""
    from ray import serve

    context: Any = serve.get_replica_context()
    config = getattr(getattr(context, "_deployment_config", None), "autoscaling_config", None)
    policy = getattr(config, "policy", None)
    if policy is None or not str(policy.policy_function).startswith(f"{__package__}"):
        return
    problems = policy.get_policy().problems(policy.policy_kwargs or {})
    if not problems:
        return
    # Settings can change under a running application. Failing its later replicas would turn a
    # typing error into an outage; the controller has logged it.
    application = serve.status().applications.get(context.app_name)
    if application is None or application.status != "RUNNING":
        raise ConfigError(" ".join(problems))
