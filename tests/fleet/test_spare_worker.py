import os

import psutil
import pytest

from ray_ckpt import checkpointable
from tests.support import ray_cluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_a_replica_from_zero_runs_in_a_worker_that_was_waiting(tmp_path):
    from ray import serve

    class Model:
        def __init__(self):
            self.drawn = os.urandom(8)

        def __call__(self):
            return self.drawn

    def workers(title):
        family = psutil.Process().children(recursive=True)
        found = psutil.process_iter(["cmdline"])
        return {it.pid for it in found if it in family and title in str(it.info["cmdline"])}

    scaling = {"min_replicas": 0, "downscale_delay_s": 3, "upscale_delay_s": 0}
    scaling |= {"metrics_interval_s": 0.1, "look_back_period_s": 0.5}
    deployment = serve.deployment(
        autoscaling_config=scaling,
        graceful_shutdown_wait_loop_s=0.1,
        ray_actor_options={"runtime_env": {"env_vars": {"OWN": "1"}}},
    )
    env = {"RAY_preload_python_modules": "ray_ckpt.serve.spare_worker"}
    with ray_cluster.cluster(tmp_path, http=False, env=env):
        handle = serve.run(deployment(checkpointable(Model)).bind(), route_prefix=None)
        drawn = handle.remote().result()
        for _ in range(2):
            eventually(lambda: not workers("ray::ServeReplica"))
            waiting = eventually(lambda: workers("ray::IDLE"))
            assert handle.remote().result() == drawn
            assert workers("ray::ServeReplica") & waiting
