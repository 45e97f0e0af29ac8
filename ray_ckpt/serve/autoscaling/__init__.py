"""Ray Serve autoscaling policies that know how long a start takes. Start with policy.py.

Serve pickles a policy's code for its controller, which may not have ray-ckpt or its dependencies
installed. So the policies, and all that they call, use only the standard library and each other.
"""

from ray_ckpt.serve.autoscaling.config import headroom_config, restore_aware_config
from ray_ckpt.serve.autoscaling.headroom import HeadroomPolicy
from ray_ckpt.serve.autoscaling.restore_aware import RestoreAwarePolicy

__all__ = ["HeadroomPolicy", "RestoreAwarePolicy", "headroom_config", "restore_aware_config"]
